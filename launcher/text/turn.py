"""Sorting the text of an assistant's turn into reasoning, text and calls, as it is written."""

import regex

from launcher.text.events import Event, Reasoning, Text
from launcher.text.markup import HEADER_END, Markup
from launcher.text.prompt import Expected, Section
from launcher.text.reader import END, SPACE, Malformed, Match, Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.signatures import unpack_signatures

_NEVER = "\ud801"  # a pattern that no text matches


class Turn:
    """`held` says that a grammar holds the answer. A call counts only where that checks it."""

    def __init__(self, markup: Markup, expected: Expected, held: bool) -> None:
        self.section: Section = expected.section
        self.in_call = False
        self._markup, self._expected, self._held = markup, expected, held
        self._format = expected.tool_format
        self._reader, self._prose = Reader(), _Prose()
        self._events: list[Event] = []
        self._calls = Calls(unpack_signatures(expected.tools), expected.max_calls, self._events)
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
        found = opening and (yield from self._reader.accept(f"{SPACE}(?:({opening})|{closing})"))
        self.section = "reasoning" if found and found[1] else "text"
        self._after_marker = bool(found)
        return True

    def _header(self) -> Parse[bool]:
        header: list[str] = []
        pattern = f"{escape(HEADER_END)}|(?P<call>{self._opening('header')})"
        while found := (yield from self._reader.until(pattern, header.append)):
            if not found["call"]:
                thinks = self._markup.reasoning_header in "".join(header)
                self.section = "reasoning" if thinks else "text"
                return True
            if (yield from self._read_calls(found, self._calls, any_name=True)):
                return True
        return False

    def _reasoning(self) -> Parse[bool]:
        closing = escape(self._markup.think_close)
        opening = _NEVER if self._held or self._markup.next_header else self._opening("text")
        self._after_marker = True
        while found := (yield from self._reader.until(f"{closing}|({opening})", self._think)):
            if not found[1]:
                self._after_marker = True
                return True
            # A call in the reasoning is a plan, unless the turn ends with it.
            planned = Calls(self._calls.tools, self._expected.max_calls, [])
            yield from self._read_calls(found, planned, any_name=False)
            last = f"{SPACE}(?:{closing}{SPACE})?{END}"
            if planned.complete and (yield from self._reader.accept(last)):
                self._calls.take(planned)
                break
            self._reader.at = found.end()
            self._think(found[0])
        return False

    def _text(self) -> Parse[bool]:
        reader, markup, prose = self._reader, self._markup, self._prose
        if markup.text_open in markup.ignored:
            yield from reader.accept(SPACE + escape(markup.text_open))
        leading = self._opening("text", "start") if self._expected.json else self._opening("start")
        before = reader.at
        found = None if self._expected.continued else (yield from reader.accept(SPACE + leading))
        if found and not (yield from self._read_calls(found, self._calls, any_name=False)):
            reader.at = before
        if self._expected.json:
            if first := (yield from reader.until(r"\S")):
                reader.at = first.start()
            yield from reader.until(_NEVER, lambda text: self._events.append(Text(text)))
            return False
        ending = escape(markup.think_close) if markup.next_header else _NEVER
        others = [f"(?P<end>{ending})", *map(escape, markup.ignored)]
        pattern = "|".join([f"(?P<call>{self._opening('text')})", *others])
        while not self.is_full and (found := (yield from reader.until(pattern, self._say))):
            if found["end"]:
                return True
            if found["call"]:
                any_name = prose.at_line_start
                if prose.in_code or not (yield from self._read_calls(found, self._calls, any_name)):
                    self._say(found[0])
        self._events.append(Text(prose.take_space()))
        return False

    def _opening(self, *places: str) -> str:
        return self._format.opening if self._format and self._format.place in places else _NEVER

    def _read_calls(self, opening: Match, calls: Calls, any_name: bool) -> Parse[bool]:
        """False, with nothing read, if what follows the opening is no call."""
        assert self._format
        reader, before = self._reader, calls.complete
        self.in_call, calls.any_name, calls.resume_at = True, any_name, opening.end()
        try:
            yield from self._format.read(reader, calls)
        except Malformed:
            was_begun = calls.abandon()
            if was_begun and reader.cut_off:
                reader.at = len(reader.text)
                return True
            reader.at = calls.resume_at
        finally:
            self.in_call = False
        if calls.complete > before and calls is self._calls:
            self._prose.restart()
            self._after_marker = True
        return calls.complete > before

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


class _Prose:
    """Follows the text before a call: its Markdown code, and the white space at its end.

    A template puts its own white space before a call, so the model's is held back and dropped.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._line = self._space = ""
        self._fenced = False

    @property
    def at_line_start(self) -> bool:
        return not self._line.strip()

    @property
    def in_code(self) -> bool:
        if self._line.lstrip().startswith("```"):
            return not self._fenced
        return self._fenced or len(regex.findall("`+", self._line)) % 2 == 1

    def add(self, text: str) -> str:
        *lines, self._line = (self._line + text).split("\n")
        for line in lines:
            self._fenced ^= bool(regex.fullmatch(r"\s*```+[^`]*", line))
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        return shown

    def take_space(self) -> str:
        space, self._space = self._space, ""
        return space
