"""Turning a completion's tokens into events: detokenizing, finding stop strings and parsing."""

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
    """Decodes one sequence's tokens into events, and decides when and why the sequence finishes.

    In a chat, a stop string applies only to the visible text, not to reasoning or tool calls. A
    stop string that contains one of the model's own markers applies to the raw output, as every
    stop string does in a text completion. None applies to the first `min_tokens` tokens.
    """

    def __init__(
        self, processor: Processor, prompt: Prompt, stop: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self.finish: Finish | None = None
        self.tokens = 0
        self.reasoning_tokens = 0
        parser_config = prompt.parser_config
        self._hidden_tokens = processor.hidden_tokens
        self._parser: OutputParser | None = None
        if parser_config:
            self._parser = OutputParser(
                processor.reasoning_format, parser_config, prompt.has_grammar
            )
        continues_prompt = not parser_config or parser_config.continued
        self._detokenizer = Detokenizer(
            processor.decode, prompt.tokens[-4:] if continues_prompt else []
        )
        raw_stops = {
            text for text in stop if text and (not parser_config or processor.contains_marker(text))
        }
        self._min_tokens = min_tokens
        self._scanners = (StopScanner(raw_stops), StopScanner({*stop} - {"", *raw_stops}))
        self._raw_stops = self._text_stops = StopScanner(())

    def feed(self, token: int, finish: Literal["stop", "length"] | None) -> list[Event]:
        """Return the events for one token. `finish` is the engine's reason, at the last token."""
        parser = self._parser
        if self.tokens == self._min_tokens:
            self._raw_stops, self._text_stops = self._scanners
        self.tokens += 1
        if parser and parser.section == "reasoning":
            self.reasoning_tokens += 1
        text = self._decode(token, finish)
        self.finish = "stop" if self._raw_stops.found else finish
        parsed: list[Event] = parser.read(text, self.finish) if parser else [Text(text)]
        events = list(self._until_stop(parsed))
        stop = self._text_stops.found or self._raw_stops.found
        if stop or (parser and parser.is_full):
            self.finish = "stop"
        if self.finish == "stop" and parser and parser.num_calls:
            self.finish = "tool_calls"
        events = list(_joined(events))
        if self.finish:
            events.append(End(self.finish, stop))
        return events

    def _decode(self, token: int, finish: str | None) -> str:
        """Return the token's text, without hidden special tokens and up to any raw stop string."""
        in_call = self._parser and self._parser.in_call  # inside a call, special tokens are data
        hidden = "" if in_call else self._hidden_tokens.get(token, "")
        text = "" if hidden or finish == "stop" else self._detokenizer.add(token)
        if finish:
            text += self._detokenizer.add(None)
        text = self._raw_stops.scan(text) + self._raw_stops.scan(hidden, shown=False)
        return text + self._raw_stops.flush() if finish else text

    def _until_stop(self, events: list[Event]) -> Iterator[Event]:
        """Yield the events up to the first stop string in the visible text."""
        stops = self._text_stops
        for event in events:
            if isinstance(event, Text):
                yield Text(stops.scan(event.text))
            elif not stops.found:
                yield from (Text(stops.flush()), event)
        if self.finish:
            yield Text(stops.flush())


def _joined(events: list[Event]) -> Iterator[Event]:
    """Merge consecutive pieces of the same kind into one event, and drop empty pieces."""
    not_empty = (event for event in events if getattr(event, "text", True))
    for kind, run in groupby(not_empty, type):
        if kind in (Text, Reasoning, Arguments):
            yield kind("".join(piece.text for piece in run))  # type: ignore[union-attr]
        else:
            yield from run
