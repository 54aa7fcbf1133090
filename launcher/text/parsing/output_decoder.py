"""Turning an answer's tokens into events."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from launcher.text.parsing.detokenizer import Detokenizer
from launcher.text.parsing.events import Arguments, End, Event, Finish, Reasoning, Text
from launcher.text.parsing.output_parser import OutputParser
from launcher.text.parsing.stop_strings import StopScanner
from launcher.text.processor import Processor
from launcher.text.prompt import Prompt


class OutputDecoder:
    """A stop string ends only a chat's text, unless it holds one of the model's own markers."""

    def __init__(self, codec: Processor, prompt: Prompt, stop: Sequence[str] = ()) -> None:
        self.finish: Finish | None = None
        self.tokens = self.reasoning_tokens = 0
        expected = prompt.parser_config
        self._hidden = codec.hidden_tokens
        self._turn = expected and OutputParser(codec.markup, expected, held=prompt.has_grammar)
        carries_on = not expected or expected.continued
        self._detokenizer = Detokenizer(codec.decode, prompt.tokens[-4:] if carries_on else [])
        anywhere = {text for text in stop if text and (not expected or codec.holds_marker(text))}
        self._stops = StopScanner(anywhere)
        self._text_stops = StopScanner({*stop} - {"", *anywhere})

    def feed(self, token: int, finish: Literal["stop", "length"] | None) -> list[Event]:
        """`finish` is the engine's reason, if this is its last token."""
        turn = self._turn
        self.tokens += 1
        self.reasoning_tokens += bool(turn and turn.section == "reasoning")
        text = self._decode(token, finish)
        self.finish = "stop" if self._stops.found else finish
        events = list(self._until_stop(turn.read(text, self.finish) if turn else [Text(text)]))
        stop = self._text_stops.found or self._stops.found
        if stop or (turn and turn.is_full):
            self.finish = "stop"
        if self.finish == "stop" and turn and turn.calls:
            self.finish = "tool_calls"
        return [*_joined(events), *([End(self.finish, stop)] if self.finish else [])]

    def _decode(self, token: int, finish: str | None) -> str:
        in_call = self._turn and self._turn.in_call  # where a special token is data
        hidden = "" if in_call else self._hidden.get(token, "")
        text = "" if hidden or finish == "stop" else self._detokenizer.add(token)
        text += self._detokenizer.add(None) if finish else ""
        text = self._stops.scan(text) + self._stops.scan(hidden, shown=False)
        return text + self._stops.flush() if finish else text

    def _until_stop(self, events: list[Event]) -> Iterator[Event]:
        stops = self._text_stops
        for event in events:
            if isinstance(event, Text):
                yield Text(stops.scan(event.text))
            elif not stops.found:
                yield from (Text(stops.flush()), event)
        if self.finish:
            yield Text(stops.flush())


def _joined(events: list[Event]) -> Iterator[Event]:
    """One event for each run of pieces, and none that is empty."""
    for kind, run in groupby((event for event in events if getattr(event, "text", True)), type):
        if kind in (Text, Reasoning, Arguments):
            yield kind("".join(piece.text for piece in run))  # type: ignore[union-attr]
        else:
            yield from run
