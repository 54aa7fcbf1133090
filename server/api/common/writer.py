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


class Usage(NamedTuple):
    """The token counts of a request."""

    prompt: int
    cached: int  # of the prompt's tokens
    completion: int
    reasoning: int  # of the completion's tokens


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
