"""The interface that each protocol implements to write a response, and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.engine.protocol.request import Token
from launcher.text.parsing.events import Event, Finish
from launcher.text.processor import Processor
from server.api.common.encoding import Json
from server.api.common.errors import ApiError
from server.http.request_memory import Reservation


class Delta(NamedTuple):
    """What one token added to one choice."""

    choice: int
    prompt: Sequence[int]
    first: bool  # this is the choice's first delta
    token: Token
    events: list[Event]
    finish: Finish | None
    echoed: bool = False  # the token is the prompt's, and comes for its log-probability
    context_full: bool = False  # the context length ended the completion before max_tokens
    usage: "Usage | None" = None  # set on the last delta of the whole request


class Usage(NamedTuple):
    """The token counts of a request, and its times as the client could have measured them."""

    prompt: int
    cached: int  # of the prompt's tokens
    completion: int
    reasoning: int  # of the completion's tokens
    prompt_seconds: float = 0  # until the first token, with any wait in the queue
    completion_seconds: float = 0  # from the first token to the last
    num_timed_tokens: int = 0  # those that came in `completion_seconds`: not a choice's first

    @property
    def timings(self) -> Json:
        """The `timings` of a response, under llama.cpp's names."""
        num_computed = self.prompt - self.cached
        return {
            "cache_n": self.cached,
            "prompt_n": num_computed,
            **_speed("prompt", num_computed, self.prompt_seconds),
            "predicted_n": self.completion,
            **_speed("predicted", self.num_timed_tokens, self.completion_seconds),
        }


def _speed(phase: str, num_tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_ms": round(1000 * seconds, 3),
        f"{phase}_per_token_ms": round(1000 * seconds / num_tokens, 3) if num_tokens else 0.0,
        f"{phase}_per_second": round(num_tokens / seconds, 3) if seconds else 0.0,
    }


@dataclass(frozen=True)
class WriterContext:
    """What a writer needs from the server. Its buffers are counted against `reservation`."""

    model: str
    processor: Processor
    reservation: Reservation
    stream: bool


class Writer(ABC):
    """Writes one response.

    A non-streaming response is `accumulate` for each delta and then `response`. A stream is
    `begin`, `stream` for each delta, and `end` or `fail`. Those return the bytes to send.
    """

    @abstractmethod
    def accumulate(self, delta: Delta) -> None:
        """Add a delta to the non-streaming response."""

    @abstractmethod
    def response(self, usage: Usage) -> Json:
        """Return the JSON of the non-streaming response."""

    def begin(self, usage: Usage) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def stream(self, delta: Delta) -> Iterable[bytes]: ...

    def keep_alive(self) -> Iterable[bytes]:
        """Return bytes that keep an idle stream open."""
        return (b": keep-alive\n\n",)

    @abstractmethod
    def end(self, usage: Usage) -> Iterable[bytes]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[bytes]: ...
