"""What OpenAI's chat and text completions share: choices, chunks and usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from server.api.common.bodies import RequestModel
from server.api.common.encoding import Json, event
from server.api.common.errors import ApiError
from server.api.common.options import MAX_CHOICES, GenerationBody
from server.api.common.writer import Delta, Usage, Writer, WriterContext

_DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(RequestModel):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChoicesWriter(Writer):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    def __init__(self, context: WriterContext, include_usage: bool, logprobs: bool) -> None:
        self._codec, self._charge = context.processor, context.charge
        self._include_usage, self._logprobs = include_usage, logprobs
        self._head = {
            "id": self.prefix + secrets.token_hex(12),
            "object": self.objects[context.stream],
            "created": int(time.time()),
            "model": context.model,
        }

    @abstractmethod
    def chunk(self, step: Delta) -> Json | None:
        """A choice's part of a stream, or None if the step brings nothing new."""

    @abstractmethod
    def choices(self) -> list[Json]:
        """The choices that were kept, in order."""

    def whole(self, usage: Usage) -> Json:
        return self._head | {"choices": self.choices(), "usage": _usage(usage)}

    def stream(self, step: Delta) -> Iterator[bytes]:
        if chunk := self.chunk(step):
            choice = {"index": step.choice, **chunk, "finish_reason": step.finish}
            usage = {"usage": None} if self._include_usage else {}
            yield from event(self._head | {"choices": [choice]} | usage)

    def end(self, usage: Usage) -> Iterator[bytes]:
        if self._include_usage:
            yield from event(self._head | {"choices": [], "usage": _usage(usage)})
        yield _DONE

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield from event(error.body)
        yield _DONE

    def _label(self, token: int) -> str:
        return self._codec.token_bytes(token).decode(errors="backslashreplace")


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.answer,
        "total_tokens": usage.prompt + usage.answer,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
