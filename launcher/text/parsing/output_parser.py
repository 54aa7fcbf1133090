"""Sorting the text of an assistant's turn into reasoning, text and calls, as it is written."""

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

_Ending = Literal["closed", "unclosed", "cut off"]  # of a run of calls; closed by its marker


class OutputParser:
    """`held` says that a grammar holds the answer. A call counts only where that checks it."""

    def __init__(self, markup: ReasoningFormat, expected: ParserConfig, held: bool) -> None:
        self.section: Section = expected.section
        self.in_call = False
        self._markup = markup
        self._expected = expected
        self._held = held
        self._format = expected.tool_format
        # A grammar checks only the model's own format, so no other is read under one.
        self._slips = self._format.slips if self._format and not held else ()
        self._reader = Reader()
        self._prose = Prose()
        self._events: list[Event] = []
        tools = unpack_signatures(expected.tools)
        self._calls = Calls(tools, expected.max_calls, self._events, held)
        self._reads_calls = True
        self._after_marker = False
        self._parser = self._turn()

    @property
    def calls(self) -> int:
        return self._calls.complete

    @property
    def is_full(self) -> bool:
        return self._calls.is_full

    def read(self, text: str, finish: str | None) -> list[Event]:
        self._reader.add(text)
        if finish:
            self._reader.end(cut_off=finish == "length")
        next(self._parser, None)
        events, self._events[:] = list(self._events), []
        return events

    def _turn(self) -> Parse[None]:
        headed, more = bool(self._markup.next_header), True
        while more and not self.is_full:
            if self.section == "start":
                more = yield from (self._header() if headed else self._start())
            elif self.section == "reasoning":
                more = yield from self._reasoning()
                self.section = "start" if headed else "text"
            else:
                more = yield from self._text()
                self.section = "start"

    def _start(self) -> Parse[bool]:
        """Only here does a marker open reasoning. Later it is the model quoting one."""
        opening, closing = escape(self._markup.think_open), escape(self._markup.think_close)
        found = None
        if opening:
            found = yield from self._reader.accept(f"{SPACE}(?:({opening})|{closing})")
        self.section = "reasoning" if found and found[1] else "text"
        self._after_marker = bool(found)
        return True

    def _header(self) -> Parse[bool]:
        header: list[str] = []
        formats = self._formats("header")
        endings = "|".join(map(escape, self._markup.header_ends))
        pattern = f"{endings}|(?P<call>{_any_opening(formats)})"
        while found := (yield from self._reader.until(pattern, header.append)):
            if not found["call"]:
                thinks = self._markup.reasoning_header in "".join(header) + found[0]
                self.section = "reasoning" if thinks else "text"
                return True
            if (yield from self._read_any(formats, found.start(), header=True)):
                return True
            header.append(self._reader.between(found.start(), self._reader.at))
        return False

    def _reasoning(self) -> Parse[bool]:
        reader = self._reader
        closing = escape(self._markup.think_close)
        formats = [] if self._held or self._markup.next_header else self._formats("text")
        formats = [tool_format for tool_format in formats if tool_format is self._format]
        pattern = f"{closing}|(?P<call>{_any_opening(formats)})"
        self._after_marker = True
        while found := (yield from reader.until(pattern, self._think)):
            if not found["call"]:
                self._after_marker = True
                return True
            # A call in the reasoning is a plan, unless the turn ends with it.
            planned = self._calls.draft()
            if reader.may_retry:
                yield from self._read_calls(formats[0], planned)
            last = f"{SPACE}(?:{closing}{SPACE})?{END}"
            if planned.complete and (yield from reader.accept(last)):
                self._calls.take(planned)
                break
            reader.at = found.end()
            self._think(found[0])
        return False

    def _text(self) -> Parse[bool]:
        reader, markup = self._reader, self._markup
        if markup.text_open in markup.ignored:
            yield from reader.accept(SPACE + escape(markup.text_open))
        if not self._expected.continued:
            yield from self._leading_calls()
        if self._expected.json:
            if first := (yield from reader.until(r"\S")):
                reader.at = first.start()
            yield from reader.until(NEVER, lambda text: self._events.append(Text(text)))
            return False
        formats = self._formats("text")
        ending = escape(markup.think_close) if markup.next_header else NEVER
        others = [f"(?P<end>{ending})", *map(escape, markup.ignored)]
        pattern = "|".join([f"(?P<call>{_any_opening(formats)})", *others])
        while not self.is_full and (found := (yield from reader.until(pattern, self._say))):
            if found["end"]:
                return True
            if found["call"] and not (yield from self._read_any(formats, found.start())):
                self._say(reader.between(found.start(), reader.at))
        self._events.append(Text(self._prose.take_space()))
        return False

    def _leading_calls(self) -> Parse[None]:
        """Read the calls that count only as the whole answer: unmarked ones, or in JSON's place."""
        places = ("text", "start") if self._expected.json else ("start",)
        if not self._format or self._format.place not in places:
            return
        start = self._reader.at
        if (yield from self._reader.accept(SPACE + self._format.opening)):
            self._calls.any_name = False
            if not (yield from self._read_marked(self._format)):
                self._reader.at = start

    def _formats(self, place: str) -> list[ToolFormat]:
        """List the formats whose calls may begin in this place, the model's own first."""
        formats = [self._format, *self._slips] if self._format else []
        return [tool_format for tool_format in formats if tool_format.place == place]

    def _read_any(
        self, formats: Sequence[ToolFormat], start: int, header: bool = False
    ) -> Parse[bool]:
        """Read calls from `start` with the first format that can.

        Return False if none can, with the cursor after the opening that they were tried for.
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
            if tool_format is self._format and (self._held or opening[0] != tool_format.bare_open):
                self._calls.any_name = header or self._prose.at_line_start
                was_call = yield from self._read_marked(tool_format)
            else:
                was_call = yield from self._read_slip(tool_format, header)
            if was_call:
                return True
        reader.at = opening_ends[0]
        # To a grammar this opening began a call, so a later one may be unchecked text in a string.
        self._reads_calls = not self._held
        return False

    def _read_marked(self, tool_format: ToolFormat) -> Parse[bool]:
        """Stream calls that have their format's full opening. Return False if there is none."""
        complete_before = self._calls.complete
        if (yield from self._read_calls(tool_format, self._calls)) == "cut off":
            return True
        if self._calls.complete == complete_before:
            return False
        self._after_calls()
        return True

    def _read_slip(self, tool_format: ToolFormat, header: bool) -> Parse[bool]:
        """Read calls that lack their marker or are in another format, unless they are prose.

        Within a sentence, only a call that still has its closing marker counts.
        Nothing is sent until that is known, since a client cannot take a streamed call back.
        """
        in_sentence = not header and not self._prose.at_sentence_start
        if in_sentence and (tool_format is not self._format or self._prose.at_line_start):
            return False
        draft = self._calls.draft()
        ending = yield from self._read_calls(tool_format, draft)
        if not draft.complete or (in_sentence and ending != "closed"):
            return False
        if not (header or ending == "cut off" or (yield from self._is_meant(tool_format, ending))):
            return False
        self._calls.take(draft)
        self._after_calls()
        return True

    def _is_meant(self, tool_format: ToolFormat, ending: _Ending) -> Parse[bool]:
        """Return whether the slip just read was made as a call, and not shown as an example.

        It was if the turn ends or another call follows. Text may follow on a new line only if
        the slip is in the model's own format, and began the answer or has its closing marker.
        """
        sequel = f"{SPACE}(?:{END}|{_any_opening(self._formats('text'))})"
        if (yield from self._reader.peek(sequel)):
            return True
        if tool_format is not self._format or not (ending == "closed" or self._prose.is_empty):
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

    def _think(self, text: str) -> None:
        self._events.append(Reasoning(self._trimmed(text)))

    def _say(self, text: str) -> None:
        text = self._trimmed(text)
        self._events.append(Text(self._prose.add(text) if self._format else text))

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text


def _any_opening(formats: Sequence[ToolFormat]) -> str:
    return "|".join(tool_format.opening for tool_format in formats) or NEVER
