"""What each protocol implements to write an answer, and what it is given."""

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
    first: bool
    token: Token
    events: list[Event]
    finish: Finish | None
    echoed: bool = False  # the token is the prompt's, and comes for its log-probability
    context_full: bool = False  # the context ended the answer, before its max_tokens


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt's tokens
    answer: int
    reasoning: int  # of the answer's tokens


@dataclass(frozen=True)
class WriterContext:
    model: str
    processor: Processor
    charge: Reservation
    stream: bool


class Writer(ABC):
    """A whole answer is `keep` for each step and then `whole`. The other methods make a stream."""

    @abstractmethod
    def keep(self, step: Delta) -> None: ...

    @abstractmethod
    def whole(self, usage: Usage) -> Json: ...

    def begin(self, usage: Usage) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def stream(self, step: Delta) -> Iterable[bytes]: ...

    def keep_alive(self) -> Iterable[bytes]:
        return (b": keep-alive\n\n",)

    @abstractmethod
    def end(self, usage: Usage) -> Iterable[bytes]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[bytes]: ...
