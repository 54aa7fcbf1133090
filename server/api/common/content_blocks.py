"""What Responses and Messages share: output as a list of content blocks, sent in named events."""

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

_MAX_PENDING_SPACES = 64


class BlockWriter(Writer):
    """Groups a completion's events into blocks of text, reasoning and tool calls.

    A subclass yields the stream events of each block. A non-streaming response runs the same
    methods and discards the events, so the subclass also adds its finished blocks to `_blocks`.
    """

    def __init__(self, context: WriterContext) -> None:
        self._context = context
        self._blocks = GrowingList(context.reservation)  # the finished blocks
        self._index = -1
        self._end = End("stop")
        self._context_full = False
        self._open_kind: Kind | None = None
        # White space is held back, because around calls it is only layout and should not make a
        # text block.
        self._pending_text = ""
        self._has_call = False

    @abstractmethod
    def open(self, kind: Kind, call: CallBegun | None) -> Iterator[Json]:
        """Begin a block, and yield its stream events. `call` is set for a tool call."""

    @abstractmethod
    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        """Add text to the open block, and yield its stream events."""

    @abstractmethod
    def close(self, kind: Kind, complete: bool) -> Iterator[Json]:
        """End the open block, and yield its stream events."""

    def accumulate(self, delta: Delta) -> None:
        self._context_full = delta.context_full
        for output_event in delta.events:
            for _ in self._read(output_event):
                pass

    def stream(self, delta: Delta) -> Iterator[bytes]:
        self._context_full = delta.context_full
        for output_event in delta.events:
            yield from self.events(self._read(output_event))

    def events(self, bodies: Iterable[Json]) -> Iterator[bytes]:
        """Encode stream events as server-sent events, each named by its `type`."""
        for body in bodies:
            yield from event(body, body["type"])

    def _read(self, output_event: Event) -> Iterator[Json]:
        """Apply one event of the completion, and yield the stream events that it causes."""
        match output_event:
            case Text(text):
                self._pending_text += text
                if (
                    self._open_kind == "text"
                    or text.strip()
                    or len(self._pending_text) > _MAX_PENDING_SPACES
                ):
                    yield from self._flush_text()
            case Reasoning(text):
                yield from self._write("reasoning", text)
            case CallBegun():
                self._pending_text = ""
                self._has_call = True
                yield from self._switch("call", output_event)
            case Arguments(text):
                yield from self.extend("call", text)
            case CallEnded(complete):
                yield from self._close(complete)
            case End(reason):
                self._end = output_event
                if self._pending_text and not self._has_call:
                    yield from self._flush_text()
                yield from self._close(reason != "length")

    def _flush_text(self) -> Iterator[Json]:
        text = self._pending_text
        self._pending_text = ""
        return self._write("text", text)

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if self._open_kind != kind:
            yield from self._switch(kind, None)
        yield from self.extend(kind, text)

    def _switch(self, kind: Kind, call: CallBegun | None) -> Iterator[Json]:
        """Close the open block, if there is one, and open the next."""
        yield from self._close(True)
        self._open_kind = kind
        self._index = self._index + 1
        yield from self.open(kind, call)

    def _close(self, complete: bool) -> Iterator[Json]:
        if kind := self._open_kind:
            self._open_kind = None
            yield from self.close(kind, complete)
