"""Turning texts to embed, and pairs to rerank, into the tokens that their model was trained on."""

import os
import secrets
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from launcher.errors import LaunchError
from launcher.memory.model_spec import ModelSpec
from launcher.text.encoder import Encoder
from launcher.text.prompt import BadPrompt, PromptTooLong
from launcher.text.quoting import QUOTE_MARK, find_control_tokens, quote_pattern
from launcher.text.windows import WINDOW_CHARACTERS

_NUM_THREADS = min(os.cpu_count() or 1, 4)
_RUN_CHARACTERS = WINDOW_CHARACTERS  # one thread tokenizes about this much text at a time
_DOCUMENT = f"document{secrets.token_hex(8)}"  # holds the document's place in a rendered prompt
_PAIR_ROLES = ("query", "document")  # as sentence-transformers and vLLM give them to a template

# The prompt on which Qwen3-Reranker was trained. Its first release has no template for it.
_QWEN_MARKERS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class TextTooLong(BadPrompt):
    """A text exceeds the model's limit, and the request did not ask for it to be cut."""


class Limit(NamedTuple):
    """The most tokens in a model's input, and whether a longer text is cut or refused."""

    max_tokens: int
    truncates: bool = False
    truncation_option: str = "truncate_prompt_tokens: -1"  # how the caller asks for that


@dataclass(frozen=True)
class Frame:
    """What surrounds each text of one request."""

    field: str  # the name of the request's texts, for errors
    before: list[int]
    after: list[int]
    lead: str = ""  # text that is tokenized together with each text
    prefix_len: int = 0  # how many of an input's first tokens are its prompt, or the query
    quotes: bool = False  # control tokens in a text are spelled as plain text


class PoolingProcessor:
    """The tokenizer of a model that embeds or reranks. Several threads may use it at once."""

    def __init__(self, tokenizer: Any, model_spec: ModelSpec) -> None:
        assert model_spec.pooling
        self.pooling_spec = model_spec.pooling
        self._name = model_spec.name
        self._vocab_size = model_spec.vocab_size
        self._tokenizer = tokenizer
        self._backend: Tokenizer = getattr(tokenizer, "backend_tokenizer", None)
        if not isinstance(self._backend, Tokenizer):
            raise LaunchError(f"{self._name} needs a tokenizer.json. Copy it from its release.")
        # A tokenizer.json may have both on. Texts are cut only here, and padded by the engine.
        self._backend.no_truncation()
        self._backend.no_padding()
        control_tokens = find_control_tokens(tokenizer, "")
        self._quote_pattern = quote_pattern(control_tokens.values())
        self._encoder = Encoder(tokenizer, control_tokens)
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "tokenizer")
        self.label_tokens: tuple[int, ...] = ()
        if self.pooling_spec.scores_tokens:
            self.label_tokens = self._find_label_tokens()
            self._render_pair = self._choose_pair_prompt()

    def embedding_frame(self, prompt_name: str | None = None) -> Frame:
        """Return the frame of texts to embed: the special tokens, and any prompt."""
        prompts = self.pooling_spec.prompts
        if prompt_name is not None and prompt_name not in prompts:
            known = f"Use one of {', '.join(prompts)}." if prompts else "It has none; leave it out."
            raise BadPrompt(f"The model has no prompt of that name. {known}", "prompt_name")
        prompt = self.pooling_spec.default_prompt if prompt_name is None else prompts[prompt_name]
        prompt = self._fold_case(prompt)
        before, after = self._special_tokens("a")
        prompt_tokens = self._encoder.encode(prompt, 2**20, special=False)
        prefix_len = len(before) + len(prompt_tokens) if prompt else 0
        return Frame("input", before, after, prompt, prefix_len)

    def output_size(self, dimensions: int | None) -> int:
        """Return the size of a request's vectors, which may be smaller than the model's."""
        most = self.pooling_spec.dimensions
        if dimensions is not None and not 1 <= dimensions <= most:
            message = f"dimensions is {dimensions}, and the model has {most}. Use 1 to {most}."
            raise BadPrompt(message, "dimensions")
        return dimensions or most

    def rerank_frame(self, query: str, instruction: str | None, limit: Limit) -> Frame:
        """Return the frame of documents to score, which holds the query. A query is never cut."""
        if instruction is None:
            instruction = self.pooling_spec.default_prompt
        try:
            before, lead, after = self._pair_tokens(
                self._fold_case(query), instruction, limit.max_tokens
            )
            if len(before) + len(after) >= limit.max_tokens:
                raise PromptTooLong(len(before) + len(after), limit.max_tokens)
        except PromptTooLong as error:
            message = (
                f"The query takes about {error.tokens} tokens, which leaves no room for a document "
                f"in the maximum context length of {limit.max_tokens}. Shorten the query."
            )
            raise TextTooLong(message, "query") from None
        return Frame("documents", before, after, lead, len(before), quotes=True)

    def encode(self, texts: Sequence[str], frame: Frame, limit: Limit) -> Iterator["array[int]"]:
        """Yield the model's whole input for each text, in memory that their number does not grow.

        Raise TextTooLong, with its index, for the first text that is over the limit.
        """
        room = limit.max_tokens - len(frame.before) - len(frame.after)
        if room <= max(frame.prefix_len - len(frame.before), 0):
            message = f"{limit.max_tokens} tokens leave no room for any text. Allow more."
            raise BadPrompt(message, "truncate_prompt_tokens")
        prepared = (frame.lead + self._prepare(text, frame, room) for text in texts)
        for index, tokens in enumerate(self._tokenize(prepared, room)):
            if len(tokens) > room and not limit.truncates:
                raise _too_long(frame, index, limit)
            framed = array("i", frame.before + tokens[:room] + frame.after)
            if not framed:
                raise BadPrompt(f"{frame.field}[{index}] is empty. Send some text.", frame.field)
            if max(framed) >= self._vocab_size:  # MLX does not check indexes
                message = f"{frame.field}[{index}] has a token that the model lacks: {max(framed)}."
                raise BadPrompt(f"{message} Its tokenizer does not suit it.", frame.field)
            yield framed

    def _prepare(self, text: str, frame: Frame, room: int) -> str:
        text = self._fold_case(text)
        return self._quote(text, room) if frame.quotes else text

    def _fold_case(self, text: str) -> str:
        return text.lower() if self.pooling_spec.lower_case else text

    def _quote(self, text: str, max_tokens: int) -> str:
        """Mark the control tokens in a text. Any past `max_tokens` never reach the model."""
        return self._quote_pattern.sub(rf"\g<0>{QUOTE_MARK}", text, max_tokens + 1)

    def _tokenize(self, texts: Iterable[str], room: int) -> Iterator[list[int]]:
        """Yield each text's tokens, or more than `room` of its first ones.

        Short texts are tokenized in runs, a few runs at once, on threads that release the GIL.
        """
        runs: list[list[str]] = [[]]
        num_characters = 0

        def finish_runs() -> Iterator[list[int]]:
            apply = self._threads.map if len(runs) > 1 else map
            for encodings in apply(self._tokenize_run, runs):
                yield from encodings
            runs[:] = [[]]

        for text in texts:
            if len(text) > WINDOW_CHARACTERS or QUOTE_MARK in text:
                yield from finish_runs()
                yield self._encoder.encode_start(text, room)
                continue
            if runs[-1] and num_characters + len(text) > _RUN_CHARACTERS:
                if len(runs) == _NUM_THREADS:
                    yield from finish_runs()
                else:
                    runs.append([])
            num_characters = len(text) + (num_characters if runs[-1] else 0)
            runs[-1].append(text)
        yield from finish_runs()

    def _tokenize_run(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _special_tokens(self, *sample: str) -> list[list[int]]:
        """Return the runs of tokens that the tokenizer puts around one text, or around a pair."""
        encoding = self._backend.encode(*sample)
        runs: list[list[int]] = [[] for _ in range(len(sample) + 1)]
        run_index = 0
        for token, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if sequence is None:
                runs[run_index].append(token)
            else:
                run_index = sequence + 1
        return runs

    def _pair_tokens(
        self, query: str, instruction: str, max_tokens: int
    ) -> tuple[list[int], str, list[int]]:
        """Return the tokens before a document, the space that leads it, and the tokens after it."""
        query = self._quote(query, max_tokens)
        instruction = self._quote(instruction, max_tokens)

        def encode(text: str) -> list[int]:
            return self._encoder.encode(text, max_tokens, special=False)

        if not self.pooling_spec.scores_tokens:
            first, between, last = self._special_tokens("a", "b")
            return first + encode(instruction + query) + between, "", last
        before, _, after = self._render_pair(query, instruction).partition(_DOCUMENT)
        lead = " " if before.endswith(" ") else ""  # a space is part of the next word's token
        return encode(before.removesuffix(lead)), lead, encode(after)

    def _choose_pair_prompt(self) -> Callable[[str, str], str]:
        """Return what renders a decoder's prompt: its template if that takes pairs, else Qwen's."""
        query = f"query{secrets.token_hex(8)}"
        with suppress(Exception):  # there may be no template, and one for chats may raise anything
            prompt = self._render_template(query, "")
            names_roles = all(role in self._tokenizer.chat_template for role in _PAIR_ROLES)
            if names_roles and query in prompt and prompt.count(_DOCUMENT) == 1:
                return self._render_template
        if None in map(self._backend.token_to_id, _QWEN_MARKERS):
            raise LaunchError(
                f'{self._name} cannot rerank: its chat template has no "query" and "document" '
                "roles, and it is no Qwen3 model. Give it such a template with --chat-template."
            )
        return _render_qwen_prompt

    def _render_template(self, query: str, instruction: str) -> str:
        contents = {"system": instruction} if instruction else {}
        contents |= dict(zip(_PAIR_ROLES, (query, _DOCUMENT), strict=True))
        messages = [{"role": role, "content": text} for role, text in contents.items()]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))

    def _find_label_tokens(self) -> tuple[int, ...]:
        """Return the tokens whose logits make a decoder's score: "yes", and then any "no"."""
        tokens = self.pooling_spec.label_tokens or tuple(
            map(self._backend.token_to_id, ("yes", "no"))
        )
        if not all(token is not None and 0 <= token < self._vocab_size for token in tokens):
            raise LaunchError(f'{self._name} cannot rerank: it has no tokens for "yes" and "no".')
        return tokens


def _render_qwen_prompt(query: str, instruction: str) -> str:
    instruction = instruction or _QWEN_INSTRUCTION
    return _QWEN_PROMPT.format(instruction=instruction, query=query, document=_DOCUMENT)


def _too_long(frame: Frame, index: int, limit: Limit) -> TextTooLong:
    subject = f"{frame.field}[{index}]{', with the query,' if frame.quotes else ''}"
    message = (
        f"{subject} is longer than the model's maximum context length of {limit.max_tokens} "
        f"tokens. Split it, or have it cut with {limit.truncation_option}."
    )
    return TextTooLong(message, frame.field)
