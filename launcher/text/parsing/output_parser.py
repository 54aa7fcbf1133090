"""Streaming parser that splits a chat completion into reasoning, text and tool calls.

A "slip" is a call that a model writes without its opening marker, or in a format other than its
own: see `ToolFormat.slips`. A "header" begins each message in formats such as gpt-oss's, where one
turn is several messages: see `ReasoningFormat`.
"""

from collections.abc import Sequence
from typing import Literal

from launcher.text.parsing.events import Event, Reasoning, Text
from launcher.text.parsing.prose import Prose
from launcher.text.parsing.reader import END, NEVER, SPACE, Malformed, Parse, Reader, escape
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import ParserConfig, Section
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import ToolFormat
from launcher.text.tools.signatures import unpack_signatures

# How a run of calls ended: with its closing marker, without it, or at the token limit.
_Ending = Literal["closed", "unclosed", "cut off"]


class OutputParser:
    """Parses one completion. The methods that return `Parse` wait for more text by yielding.

    `is_constrained` says that a grammar constrains the completion. A call is then accepted only in
    a place and format in which the grammar has checked it.
    """

    def __init__(
        self, reasoning_format: ReasoningFormat, parser_config: ParserConfig, is_constrained: bool
    ) -> None:
        self.section: Section = parser_config.section
        self.in_call = False
        self._reasoning_format = reasoning_format
        self._parser_config = parser_config
        self._is_constrained = is_constrained
        self._tool_format = parser_config.tool_format
        # A grammar checks only the model's own format, so no other is read under one.
        self._slips = self._tool_format.slips if self._tool_format and not is_constrained else ()
        self._reader = Reader()
        self._prose = Prose()
        self._events: list[Event] = []
        tools = unpack_signatures(parser_config.tools)
        self._calls = Calls(tools, parser_config.max_calls, self._events, is_constrained)
        self._reads_calls = True
        self._after_marker = False
        self._parser = self._parse_turn()

    @property
    def num_calls(self) -> int:
        """The number of complete calls so far."""
        return self._calls.num_complete

    @property
    def is_full(self) -> bool:
        """Whether the completion has made as many calls as the request allows."""
        return self._calls.is_full

    def read(self, text: str, finish: str | None) -> list[Event]:
        """Parse the next piece of text and return its events. `finish` is set with the last."""
        self._reader.add(text)
        if finish:
            self._reader.end(cut_off=finish == "length")
        next(self._parser, None)
        events = list(self._events)
        self._events.clear()  # in place, since `_calls` appends to the same list
        return events

    def _parse_turn(self) -> Parse[None]:
        """Parse the whole turn. Each section's method returns whether another section follows."""
        has_headers = bool(self._reasoning_format.next_header)
        has_more = True
        while has_more and not self.is_full:
            if self.section == "start":
                has_more = yield from (self._parse_header() if has_headers else self._parse_start())
            elif self.section == "reasoning":
                has_more = yield from self._parse_reasoning()
                self.section = "start" if has_headers else "text"
            else:
                has_more = yield from self._parse_text()
                self.section = "start"

    def _parse_start(self) -> Parse[bool]:
        """Decide whether the turn begins with reasoning or with text.

        The opening marker counts only here. Anywhere later, the model is quoting it.
        """
        opening = escape(self._reasoning_format.think_open)
        closing = escape(self._reasoning_format.think_close)
        match = None
        if opening:
            match = yield from self._reader.accept(f"{SPACE}(?:({opening})|{closing})")
        self.section = "reasoning" if match and match[1] else "text"
        self._after_marker = bool(match)
        return True

    def _parse_header(self) -> Parse[bool]:
        """Read a message's header, which says whether reasoning, text or a call follows."""
        header: list[str] = []
        formats = self._formats_at("header")
        endings = "|".join(map(escape, self._reasoning_format.header_ends))
        pattern = f"{endings}|(?P<call>{_any_opening(formats)})"
        while match := (yield from self._reader.until(pattern, header.append)):
            if not match["call"]:
                is_reasoning = self._reasoning_format.reasoning_header in "".join(header) + match[0]
                self.section = "reasoning" if is_reasoning else "text"
                return True
            if (yield from self._read_any(formats, match.start(), header=True)):
                return True
            header.append(self._reader.between(match.start(), self._reader.at))
        return False

    def _parse_reasoning(self) -> Parse[bool]:
        """Emit reasoning up to its closing marker. Return False if the turn ends first."""
        reader = self._reader
        closing = escape(self._reasoning_format.think_close)
        may_have_calls = not (self._is_constrained or self._reasoning_format.next_header)
        formats = self._formats_at("text") if may_have_calls else []
        formats = [tool_format for tool_format in formats if tool_format is self._tool_format]
        pattern = f"{closing}|(?P<call>{_any_opening(formats)})"
        self._after_marker = True
        while match := (yield from reader.until(pattern, self._emit_reasoning)):
            if not match["call"]:
                self._after_marker = True
                return True
            # A call inside the reasoning is only the model planning, unless the turn ends with it.
            planned = self._calls.tentative()
            if reader.may_retry:
                yield from self._read_calls(formats[0], planned)
            turn_end = f"{SPACE}(?:{closing}{SPACE})?{END}"
            if planned.num_complete and (yield from reader.accept(turn_end)):
                self._calls.commit(planned)
                break
            reader.at = match.end()
            self._emit_reasoning(match[0])
        return False

    def _parse_text(self) -> Parse[bool]:
        """Emit text and the calls within it. Return True if another message follows."""
        reader = self._reader
        reasoning_format = self._reasoning_format
        if reasoning_format.text_open in reasoning_format.ignored:
            yield from reader.accept(SPACE + escape(reasoning_format.text_open))
        if not self._parser_config.continued:
            yield from self._read_leading_calls()
        if self._parser_config.json:
            first = yield from reader.until(r"\S")
            if first:
                reader.at = first.start()
            yield from reader.until(NEVER, lambda text: self._events.append(Text(text)))
            return False
        formats = self._formats_at("text")
        ending = escape(reasoning_format.think_close) if reasoning_format.next_header else NEVER
        other_markers = [f"(?P<end>{ending})", *map(escape, reasoning_format.ignored)]
        pattern = "|".join([f"(?P<call>{_any_opening(formats)})", *other_markers])
        while not self.is_full and (match := (yield from reader.until(pattern, self._emit_text))):
            if match["end"]:
                return True
            if match["call"] and not (yield from self._read_any(formats, match.start())):
                self._emit_text(reader.between(match.start(), reader.at))
        self._events.append(Text(self._prose.take_space()))
        return False

    def _read_leading_calls(self) -> Parse[None]:
        """Read calls that count only at the start: unmarked ones, or ones in place of JSON."""
        places = ("text", "start") if self._parser_config.json else ("start",)
        if not self._tool_format or self._tool_format.place not in places:
            return
        start = self._reader.at
        if (yield from self._reader.accept(SPACE + self._tool_format.opening)):
            self._calls.accepts_any_name = False
            if not (yield from self._read_marked(self._tool_format)):
                self._reader.at = start

    def _formats_at(self, place: str) -> list[ToolFormat]:
        """List the formats whose calls may begin in this place, the model's own first."""
        formats = [self._tool_format, *self._slips] if self._tool_format else []
        return [tool_format for tool_format in formats if tool_format.place == place]

    def _read_any(
        self, formats: Sequence[ToolFormat], start: int, header: bool = False
    ) -> Parse[bool]:
        """Read calls from `start` with the first format that can parse them.

        Return False if none can, and leave the cursor after the first opening that matched.
        """
        reader = self._reader
        opening_ends = []
        for tool_format in formats:
            reader.at = start
            opening = yield from reader.accept(tool_format.opening)
            if not opening:
                continue
            opening_ends.append(opening.end())
            if (self._prose.in_code and not header) or not (self._reads_calls and reader.may_retry):
                break
            is_marked = self._is_constrained or opening[0] != tool_format.bare_open
            if tool_format is self._tool_format and is_marked:
                self._calls.accepts_any_name = header or self._prose.at_line_start
                was_call = yield from self._read_marked(tool_format)
            else:
                was_call = yield from self._read_slip(tool_format, header)
            if was_call:
                return True
        reader.at = opening_ends[0]
        # A grammar took this opening as the start of a call. A later opening may therefore lie
        # inside a string, where nothing checked it, so stop reading calls.
        self._reads_calls = not self._is_constrained
        return False

    def _read_marked(self, tool_format: ToolFormat) -> Parse[bool]:
        """Stream calls that have their format's full opening. Return False if there is none."""
        complete_before = self._calls.num_complete
        if (yield from self._read_calls(tool_format, self._calls)) == "cut off":
            return True
        if self._calls.num_complete == complete_before:
            return False
        self._after_calls()
        return True

    def _read_slip(self, tool_format: ToolFormat, header: bool) -> Parse[bool]:
        """Read calls that lack their marker or are in another format, unless they are prose.

        Within a sentence, only a call that still has its closing marker counts.
        Nothing is sent until that is known, since a client cannot take a streamed call back.
        """
        in_sentence = not header and not self._prose.at_sentence_start
        if in_sentence and (tool_format is not self._tool_format or self._prose.at_line_start):
            return False
        tentative = self._calls.tentative()
        ending = yield from self._read_calls(tool_format, tentative)
        if not tentative.num_complete or (in_sentence and ending != "closed"):
            return False
        if not (
            header or ending == "cut off" or (yield from self._is_real_call(tool_format, ending))
        ):
            return False
        self._calls.commit(tentative)
        self._after_calls()
        return True

    def _is_real_call(self, tool_format: ToolFormat, ending: _Ending) -> Parse[bool]:
        """Return whether the slip just read is a real call, and not an example in the text.

        It is real if the turn ends or another call follows. Text may follow on a new line only if
        the slip is in the model's own format, and began the completion or has its closing marker.
        """
        following = f"{SPACE}(?:{END}|{_any_opening(self._formats_at('text'))})"
        if (yield from self._reader.peek(following)):
            return True
        if tool_format is not self._tool_format or not (ending == "closed" or self._prose.is_empty):
            return False
        return bool((yield from self._reader.peek(r"[ \t\r]*\n")))

    def _read_calls(self, tool_format: ToolFormat, calls: Calls) -> Parse[_Ending]:
        """Read a run of calls from after its opening, up to the last one that is complete."""
        reader = self._reader
        self.in_call = True
        calls.resume_at = reader.at
        try:
            return "closed" if (yield from tool_format.read(reader, calls)) else "unclosed"
        except Malformed:
            if calls.abandon() and reader.cut_off:
                reader.at = reader.length
                return "cut off"
            reader.at = calls.resume_at
            return "unclosed"
        finally:
            self.in_call = False

    def _after_calls(self) -> None:
        self._prose.restart()
        self._after_marker = True

    def _emit_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(self._trimmed(text)))

    def _emit_text(self, text: str) -> None:
        text = self._trimmed(text)
        self._events.append(Text(self._prose.add(text) if self._tool_format else text))

    def _trimmed(self, text: str) -> str:
        """Drop the line breaks that directly follow a marker or a call."""
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text


def _any_opening(formats: Sequence[ToolFormat]) -> str:
    return "|".join(tool_format.opening for tool_format in formats) or NEVER
