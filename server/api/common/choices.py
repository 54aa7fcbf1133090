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
_MIN_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(RequestModel):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChoicesWriter(Writer):
    """The base class of the writers whose response is a list of `choices`."""

    prefix: ClassVar[str]  # of the response's id
    objects: ClassVar[tuple[str, str]]  # the `object` of a non-streaming response, and of a chunk

    def __init__(self, context: WriterContext, include_usage: bool, logprobs: bool) -> None:
        self._processor = context.processor
        self._reservation = context.reservation
        self._include_usage = include_usage
        self._logprobs = logprobs
        self._head = {
            "id": self.prefix + secrets.token_hex(12),
            "object": self.objects[1 if context.stream else 0],
            "created": int(time.time()),
            "model": context.model,
        }

    @abstractmethod
    def chunk(self, delta: Delta) -> Json | None:
        """Return a choice's part of a stream chunk, or None if there is nothing new to send."""

    @abstractmethod
    def choices(self) -> list[Json]:
        """Return the accumulated choices of a non-streaming response, in order."""

    def response(self, usage: Usage) -> Json:
        return self._head | {"choices": self.choices()} | _totals(usage)

    def stream(self, delta: Delta) -> Iterator[bytes]:
        if chunk := self.chunk(delta):
            choice = {"index": delta.choice, **chunk, "finish_reason": delta.finish}
            totals: Json = {}
            if self._include_usage:
                totals = {"usage": None}
            elif delta.usage:  # not in a chunk of its own: clients expect a choice in every chunk
                totals = {"timings": delta.usage.timings}
            yield from event(self._head | {"choices": [choice]} | totals)

    def end(self, usage: Usage) -> Iterator[bytes]:
        if self._include_usage:
            yield from event(self._head | {"choices": []} | _totals(usage))
        yield _DONE

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield from event(error.body)
        yield _DONE

    def _label(self, token: int) -> str:
        """Return a token's text for a log-probability entry."""
        return self._processor.token_bytes(token).decode(errors="backslashreplace")


def finite(logprob: float | None) -> float:
    """Return a log-probability that JSON can hold."""
    return logprob if logprob is not None and logprob > _MIN_LOGPROB else _MIN_LOGPROB


def _totals(usage: Usage) -> Json:
    return {"usage": _usage(usage), "timings": usage.timings}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
