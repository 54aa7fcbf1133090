"""What Responses and Messages share: an answer as a row of blocks, sent in named events."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal

from launcher.text.parsing.events import (
    Arguments,
    CallBegun,
    CallEnded,
    End,
    Event,
    Reasoning,
    Text,
)
from server.api.common.encoding import GrowingList, Json, event
from server.api.common.writer import Delta, Writer, WriterContext

Kind = Literal["text", "reasoning", "call"]

_MAX_BLANKS = 64


class BlockWriter(Writer):
    """A subclass yields each block's events, which a whole answer passes over."""

    def __init__(self, context: WriterContext) -> None:
        self._context = context
        self._blocks = GrowingList(context.charge)  # those that are closed
        self._index = -1
        self._end = End("stop")
        self._context_full = False
        self._open: Kind | None = None
        self._blanks = ""  # those around calls are layout, and make no block
        self._called = False

    @abstractmethod
    def open(self, kind: Kind, call: CallBegun | None) -> Iterator[Json]: ...

    @abstractmethod
    def extend(self, kind: Kind, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, kind: Kind, complete: bool) -> Iterator[Json]: ...

    def keep(self, step: Delta) -> None:
        self._context_full = step.context_full
        for each in step.events:
            for _ in self._read(each):
                pass

    def stream(self, step: Delta) -> Iterator[bytes]:
        self._context_full = step.context_full
        for each in step.events:
            yield from self.events(self._read(each))

    def events(self, bodies: Iterable[Json]) -> Iterator[bytes]:
        for body in bodies:
            yield from event(body, body["type"])

    def _read(self, each: Event) -> Iterator[Json]:
        match each:
            case Text(text):
                self._blanks += text
                if self._open == "text" or text.strip() or len(self._blanks) > _MAX_BLANKS:
                    yield from self._release_blanks()
            case Reasoning(text):
                yield from self._write("reasoning", text)
            case CallBegun():
                self._blanks, self._called = "", True
                yield from self._switch("call", each)
            case Arguments(text):
                yield from self.extend("call", text)
            case CallEnded(complete):
                yield from self._close(complete)
            case End(reason):
                self._end = each
                if self._blanks and not self._called:
                    yield from self._release_blanks()
                yield from self._close(reason != "length")

    def _release_blanks(self) -> Iterator[Json]:
        text, self._blanks = self._blanks, ""
        return self._write("text", text)

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._switch(kind, None)
        yield from self.extend(kind, text)

    def _switch(self, kind: Kind, call: CallBegun | None) -> Iterator[Json]:
        yield from self._close(True)
        self._open, self._index = kind, self._index + 1
        yield from self.open(kind, call)

    def _close(self, complete: bool) -> Iterator[Json]:
        if kind := self._open:
            self._open = None
            yield from self.close(kind, complete)
