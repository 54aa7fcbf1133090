"""One model's way from messages to tokens, and its defaults for sampling."""

import inspect
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from launcher.checkpoint import read_json
from launcher.errors import LaunchError
from launcher.planning.shape import ModelShape
from launcher.text.conversation import Conversation, Message, Tool
from launcher.text.markup import Markup
from launcher.text.tokenizer import load_tokenizer
from launcher.text.tokens import common_prefix

_PIECE_CHARACTERS = 8192
_SEAM_TOKENS = 4  # cutting a text in two adds at most about this many tokens
_USUAL_CHARACTERS_PER_TOKEN = 8
_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class BadPrompt(LaunchError):
    """`field` is the part of the conversation that is at fault."""

    exit_status = 2

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(BadPrompt):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"The prompt has about {tokens} tokens, and the context holds {limit}.")
        self.tokens = tokens


@dataclass(frozen=True)
class Prompt:
    tokens: "array[int]"
    boundaries: tuple[int, ...] = ()
    section: str | None = None  # of a chat: the part of the answer that the model starts in
    tools: list[dict[str, Any]] | None = None
    max_calls: int | None = None


class Codec:
    def __init__(self, folder: Path, shape: ModelShape, trust_remote_code: bool) -> None:
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        eos = generation.get("eos_token_id")
        eos = read_json(folder / "config.json").get("eos_token_id") if eos is None else eos
        eos = [eos] if isinstance(eos, int) else eos or []
        self.tokenizer = load_tokenizer(folder, eos, shape.tokenizer_defaults, trust_remote_code)
        self.markup = Markup(self.tokenizer)
        self.stop_tokens = frozenset(self.tokenizer.eos_token_ids)
        self.vocab_size = shape.vocab_size
        self.token_bytes = lru_cache(4096)(self._token_bytes)
        self._needs_boundaries = not shape.rewinds
        self.sampling_defaults = {
            key: generation[key] for key in _DEFAULTS if generation.get(key) is not None
        }
        # As in transformers, a model that does not ask for sampling is greedy.
        if generation.get("do_sample"):
            self.sampling_defaults.setdefault("temperature", 1.0)
        elif generation.get("do_sample") is False:
            self.sampling_defaults["temperature"] = 0.0

    def encode_text(self, text: str, limit: int) -> Prompt:
        return Prompt(self.checked(self._encode(text, limit, special=True) if text else []))

    def encode_chat(self, chat: Conversation, limit: int) -> Prompt:
        if chat.output_schema is not None or chat.tool_choice not in ("auto", "none"):
            raise BadPrompt("This model cannot be held to a schema or a forced tool.")
        if chat.continue_last:
            raise BadPrompt("This model cannot continue a message.")
        if not any(message.content or message.calls for message in chat.messages):
            raise BadPrompt("Every message is empty. Send some text.")
        messages = list(map(_message, chat.messages))
        tools = [_tool(tool) for tool in chat.tools if chat.tool_choice != "none"]
        if tools and not self.tokenizer.has_tool_calling:
            raise BadPrompt("mlx-lm has no parser for this model's tools.", "tools")
        switches = {"reasoning_effort": chat.effort, "enable_thinking": chat.thinking}
        variables = {k: v for k, v in switches.items() if v is not None} | dict(chat.variables)
        text = self._render(messages, tools, variables, prompt=True)
        tokens = self.checked(self._encode(text, limit, special=False))
        boundaries = set()
        if self._needs_boundaries:
            # What the next turn will share, and what other chats with this system prompt will.
            other = [{"role": "user", "content": ""}]
            system = [[messages[0], *other]] if messages[0]["role"] == "system" else []
            for variant in (messages, *system):
                try:
                    part = self._encode(
                        self._render(variant, tools, variables, False), limit, False
                    )
                except BadPrompt:
                    continue
                boundaries.add(min(common_prefix(array("i", part), tokens), len(tokens) - 1))
        section, max_calls = self.markup.first_section(text), None if chat.parallel_calls else 1
        return Prompt(tokens, tuple(sorted(boundaries)), section, tools, max_calls)

    def checked(self, tokens: Sequence[int]) -> "array[int]":
        """MLX does not check an index, so a token outside the vocabulary must never reach it."""
        if not tokens:
            raise BadPrompt("The prompt is empty. Send some text.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise BadPrompt(
                    f"Token {token} is outside the vocabulary, 0 to {self.vocab_size - 1}."
                )
        return array("i", tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _token_bytes(self, token: int) -> bytes:
        """One token's bytes, which may be part of a character."""
        piece = self.tokenizer.convert_ids_to_tokens(token) or ""
        text = self.decode([token])
        if "\ufffd" not in text:
            return (" " + text.lstrip(" ") if piece[:1] == "▁" != piece[1:2] else text).encode()
        if piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        from mlx_lm.tokenizer_utils import _byte_decoder

        table = _byte_decoder()
        return bytes(map(table.get, piece)) if set(piece) <= table.keys() else text.encode()

    def _render(
        self, messages: list[dict[str, Any]], tools: Any, variables: dict[str, Any], prompt: bool
    ) -> str:
        if not self.tokenizer.has_chat_template:
            raise BadPrompt("This model has no chat template. Use /v1/completions.")
        own = inspect.signature(self.tokenizer._tokenizer.apply_chat_template).parameters
        if taken := variables.keys() & {*own, "messages"} - {
            "thinking",
            "enable_thinking",
            "documents",
        }:
            raise BadPrompt(f"chat_template_kwargs may not set {min(taken)}. Leave it out.")
        options = {**variables, **({"tools": tools} if tools else {})}
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt, **options
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadPrompt(f"The model's chat template rejects these messages: {error}") from None

    def _encode(self, text: str, limit: int, special: bool) -> list[int]:
        """The tokenizer takes hundreds of bytes for each token, so count in pieces first."""
        if len(text) > _PIECE_CHARACTERS and len(text.encode()) > limit:
            tokens: list[int] = []
            for pieces, start in enumerate(range(0, len(text), _PIECE_CHARACTERS), 1):
                piece = text[start : start + _PIECE_CHARACTERS]
                tokens += self.tokenizer.encode(piece, add_special_tokens=special and not start)
                if len(tokens) - _SEAM_TOKENS * pieces > limit:
                    raise PromptTooLong(len(tokens) * len(text) // (start + len(piece)), limit)
            if len(text) > _USUAL_CHARACTERS_PER_TOKEN * limit:
                return tokens  # mostly padding, and too large to take whole
        return list(self.tokenizer.encode(text, add_special_tokens=special))


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _as_object(call.arguments)},
        }
        for call in message.calls
    ]
    optional = {
        "reasoning": message.reasoning,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "name": message.name,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **given}


def _as_object(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
