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
    refused: ClassVar[Refusals] = ChoicesBody.refused | {
        "suffix": ("suffix", [""]),
        "best_of": ("best_of", [1]),
        "response_format": ("response_format outside a chat", [{"type": "text"}]),
        "add_special_tokens": ("`add_special_tokens` (send token ids)", [True]),
        "top_logprobs": ("`top_logprobs` here (give their number as `logprobs`)", [0]),
        "tools": ("tools outside a chat", [[]]),
    }
    ids_field = "prompt"

    prompt: str | TokenIds | Many[str] | Many[TokenIds]
    max_tokens: Annotated[int, Field(ge=0, le=2**40)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_tokens == 0 and not self.scores_prompt:
            raise invalid("max_tokens may be 0 only with `echo` and `logprobs`.", "max_tokens")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def param(self, field: str) -> str:
        return "prompt"

    def prompts(self, codec: Processor, context: int) -> list[Prompt]:
        given: Any = self.prompt
        if isinstance(given, str | PackedIds) or not given or isinstance(given[0], int):
            given = [given]
        if len(given) * self.n > MAX_CHOICES:
            raise BadPrompt(f"Prompts times n may be at most {MAX_CHOICES}.")
        return [
            codec.encode_text(each, context)
            if isinstance(each, str)
            else Prompt(codec.checked(unpack(each, context)))
            for each in given
        ]

    def writer(self) -> Callable[[WriterContext], Writer]:
        return partial(
            CompletionWriter,
            include_usage=self.stream_options.include_usage,
            logprobs=self.logprobs is not None,
            echo=self.echo,
        )


class CompletionWriter(ChoicesWriter):
    prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def __init__(
        self, context: WriterContext, include_usage: bool, logprobs: bool, echo: bool
    ) -> None:
        super().__init__(context, include_usage, logprobs)
        self._echo = echo
        self._characters: Counter[int] = Counter()
        self._echoed_characters: Counter[int] = Counter()
        self._kept: dict[int, Json] = {}

    def chunk(self, step: Delta) -> Json | None:
        text, token = self._text(step), step.token
        if not self._logprobs:
            return {"text": text, "logprobs": None} if text or step.first or step.finish else None
        best: Json = {}
        for number, logprob in token.alternatives:  # of two with one label, the likelier keeps it
            best.setdefault(self._label(number), finite(logprob))
        scores = (None, None) if step.echoed and step.first else (finite(token.logprob), best)
        row = (self._label(token.id), *scores, self._offset(step, text))
        return {"text": text, "logprobs": {k: [v] for k, v in zip(_COLUMNS, row, strict=True)}}

    def keep(self, step: Delta) -> None:
        if step.first:
            columns = {name: GrowingList(self._charge) for name in _COLUMNS if self._logprobs}
            text = GrowingText(self._charge)
            self._kept[step.choice] = {
                "index": step.choice,
                "text": text,
                "logprobs": columns or None,
            }
        choice = self._kept[step.choice]
        choice["finish_reason"] = step.finish
        if chunk := self.chunk(step):
            choice["text"].add(chunk["text"])
            for name, (value,) in (chunk["logprobs"] or {}).items():
                choice["logprobs"][name].add(value)

    def choices(self) -> list[Json]:
        return [self._kept[index] for index in sorted(self._kept)]

    def _offset(self, step: Delta, text: str) -> int:
        """The echo's text comes whole with the first step, so its tokens are counted apart."""
        offset = (self._echoed_characters if step.echoed else self._characters)[step.choice]
        self._characters[step.choice] += len(text)
        if step.echoed:
            starts = (byte & 0xC0 != 0x80 for byte in self._codec.token_bytes(step.token.id))
            self._echoed_characters[step.choice] += sum(starts)
        return offset

    def _text(self, step: Delta) -> str:
        echo = self._codec.decode(step.prompt) if step.first and self._echo else ""
        return echo + "".join(event.text for event in step.events if isinstance(event, Text))
