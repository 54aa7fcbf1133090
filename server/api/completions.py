"""OpenAI's text completions: POST /v1/completions."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from launcher.text.parsing.events import Text
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt, Prompt
from server.api.common.bodies import Many, PackedIds, Refusals, TokenIds, unpack
from server.api.common.choices import ChoicesBody, ChoicesWriter, finite
from server.api.common.encoding import GrowingList, GrowingText, Json
from server.api.common.errors import invalid
from server.api.common.options import MAX_CHOICES, Alternatives
from server.api.common.writer import Delta, Writer, WriterContext

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBody(ChoicesBody):
    """The request body of a text completion. `prompt` is one or several texts or token lists."""

    refused: ClassVar[Refusals] = ChoicesBody.refused | {
        "best_of": ("best_of", [1]),
        "response_format": ("response_format outside a chat", [{"type": "text"}]),
        "add_special_tokens": ("`add_special_tokens` (send token ids)", [True]),
        "top_logprobs": ("`top_logprobs` here (give their number as `logprobs`)", [0]),
        "tools": ("tools outside a chat", [[]]),
        "thinking_token_budget": ("a thinking budget outside a chat", [-1]),
    }
    ids_field = "prompt"

    prompt: str | TokenIds | Many[str] | Many[TokenIds]
    max_tokens: Annotated[int, Field(ge=0, le=2**40)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""  # the text that follows the completion

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_tokens == 0 and not self.scores_prompt:
            raise invalid("max_tokens may be 0 only with `echo` and `logprobs`.", "max_tokens")
        if self.suffix and self.echo:
            raise invalid("`echo` cannot be used with `suffix`. Leave one out.", "echo")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def param(self, field: str) -> str:
        return "suffix" if field == "suffix" else "prompt"

    def prompts(self, processor: Processor, max_model_len: int) -> list[Prompt]:
        """Return one prompt for each text or token list in `prompt`."""
        prompts: Any = self.prompt
        if isinstance(prompts, str | PackedIds) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadPrompt(f"Prompts times n may be at most {MAX_CHOICES}.")
        if self.suffix:
            if not isinstance(prompts[0], str):
                raise BadPrompt("With `suffix`, the prompt must be text and not token ids.")
            return [processor.encode_infill(text, self.suffix, max_model_len) for text in prompts]
        return [
            processor.encode_text(prompt, max_model_len)
            if isinstance(prompt, str)
            else Prompt(processor.checked_tokens(unpack(prompt, max_model_len)))
            for prompt in prompts
        ]

    def stop_tokens(self, processor: Processor) -> frozenset[int]:
        stop_tokens = super().stop_tokens(processor)
        if self.suffix and not self.ignore_eos:
            return stop_tokens | processor.fill_in_middle.stop_tokens
        return stop_tokens

    def writer(self) -> Callable[[WriterContext], Writer]:
        return partial(
            CompletionWriter,
            include_usage=self.stream_options.include_usage,
            logprobs=self.logprobs is not None,
            echo=self.echo,
        )


class CompletionWriter(ChoicesWriter):
    """Writes a text completion, as chunks or as one response."""

    prefix = "cmpl-"
    objects = ("text_completion", "text_completion")  # of a whole response, and of a chunk

    def __init__(
        self, context: WriterContext, include_usage: bool, logprobs: bool, echo: bool
    ) -> None:
        super().__init__(context, include_usage, logprobs)
        self._echo = echo
        self._characters: Counter[int] = Counter()
        self._echoed_characters: Counter[int] = Counter()
        self._choices: dict[int, Json] = {}

    def chunk(self, delta: Delta) -> Json | None:
        """Return a delta's text and logprobs. The first token of an echoed prompt has no score."""
        text = self._text(delta)
        token = delta.token
        if not self._logprobs:
            return {"text": text, "logprobs": None} if text or delta.first or delta.finish else None
        top_logprobs: Json = {}
        # If two tokens have the same text, the likelier one is reported.
        for token_id, logprob in token.alternatives:
            top_logprobs.setdefault(self._label(token_id), finite(logprob))
        scores = (
            (None, None) if delta.echoed and delta.first else (finite(token.logprob), top_logprobs)
        )
        row = (self._label(token.id), *scores, self._offset(delta, text))
        logprobs = {name: [value] for name, value in zip(_COLUMNS, row, strict=True)}
        return {"text": text, "logprobs": logprobs}

    def accumulate(self, delta: Delta) -> None:
        if delta.first:
            columns = {name: GrowingList(self._reservation) for name in _COLUMNS if self._logprobs}
            text = GrowingText(self._reservation)
            self._choices[delta.choice] = {
                "index": delta.choice,
                "text": text,
                "logprobs": columns or None,
            }
        choice = self._choices[delta.choice]
        choice["finish_reason"] = delta.finish
        if chunk := self.chunk(delta):
            choice["text"].add(chunk["text"])
            for name, (value,) in (chunk["logprobs"] or {}).items():
                choice["logprobs"][name].add(value)

    def choices(self) -> list[Json]:
        return [self._choices[index] for index in sorted(self._choices)]

    def _offset(self, delta: Delta, text: str) -> int:
        """Return a token's `text_offset`, and advance the count of characters.

        The echoed prompt's text is sent whole with the first delta, so the offsets of the prompt's
        tokens are counted separately, from their bytes.
        """
        offset = (self._echoed_characters if delta.echoed else self._characters)[delta.choice]
        self._characters[delta.choice] += len(text)
        if delta.echoed:
            character_starts = (
                byte & 0xC0 != 0x80 for byte in self._processor.token_bytes(delta.token.id)
            )
            self._echoed_characters[delta.choice] += sum(character_starts)
        return offset

    def _text(self, delta: Delta) -> str:
        """Return a delta's text. With `echo`, the first delta's begins with the prompt."""
        echo = self._processor.decode(delta.prompt) if delta.first and self._echo else ""
        return echo + "".join(event.text for event in delta.events if isinstance(event, Text))
