"""A cursor over text that the model is still generating.

Parsers are generators, which yield when they need more text than has arrived. They therefore read
like parsers of a complete string, and token boundaries cannot change their result.

Parsers run on the server's event loop, so their work must be linear in the completion's length.
"""

from collections.abc import Callable, Generator
from functools import cache
from io import StringIO
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Parse = Generator[None, None, T]  # a parser: it yields to wait for text, and returns a T
Sink = Callable[[str], object]  # receives text piece by piece

END = "\ud800"  # follows the text if the model ended it; no decoded text holds a lone surrogate
SPACE = r"[ \t\r\n]*"
NEVER = "\ud801"  # a pattern that no text matches

_SHORT_MATCH_CHARACTERS = 1024  # a partial match up to this long is tried again for every token
_MAX_REREADS = 3
_FREE_REREAD_CHARACTERS = 16_384

_ESCAPES = {ord(character): "\\" + character for character in "\\.+*?()|[]{}^$/"}
_ESCAPES |= {code: rf"\x{code:02x}" for code in range(0x20)}


class Malformed(Exception):
    """The text does not have the form that the parser expected."""


class ReaderMatch:
    """A regex match whose positions count from the start of the whole text."""

    __slots__ = ("_match", "_offset")

    def __init__(self, match: regex.Match[str], offset: int) -> None:
        self._match = match
        self._offset = offset

    def __getitem__(self, group: int | str) -> Any:
        return self._match[group]

    def start(self, group: int | str = 0) -> int:
        return self._offset + self._match.start(group)

    def end(self, group: int | str = 0) -> int:
        return self._offset + self._match.end(group)


class Reader:
    """Matches regex patterns at the cursor `at`, which a parser may also move back.

    A match is taken as soon as it exists, so a pattern must not end in a part that more text could
    extend. Compiled patterns are cached for ever, so none may contain a client's or a model's text.
    """

    def __init__(self) -> None:
        self.length = 0
        self.ended = False
        self.cut_off = False
        # Look-ahead results of `TaggedValues`, so that it scans only once: whether the tag at a
        # position is quoted text inside a string.
        self.is_quoted_at: dict[int, bool] = {}
        self._text = StringIO(newline="")
        self._window = ""  # a copy of the text from `_window_start` on, for the patterns
        self._window_start = 0
        self._at = 0
        self._furthest = 0
        self._reread_characters = 0

    @property
    def at(self) -> int:
        return self._at

    @at.setter
    def at(self, position: int) -> None:
        self._reread_characters += max(self._at - position, 0)
        self._furthest = max(self._furthest, position)
        self._at = position

    @property
    def may_retry(self) -> bool:
        """Return False in text that failed parses have already read too often.

        A model that repeats the start of a call would otherwise have each one read to the end.
        """
        allowance = _MAX_REREADS * self._furthest + _FREE_REREAD_CHARACTERS
        return self._at >= self._furthest or self._reread_characters <= allowance

    def add(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def end(self, cut_off: bool) -> None:
        """Mark the end of the text. `cut_off` means that a token limit ended it, not the model."""
        self.add("" if cut_off else END)
        self.ended = True
        self.cut_off = cut_off

    def between(self, start: int, stop: int) -> str:
        self._text.seek(start)
        return self._text.read(stop - start)

    def peek(self, pattern: str) -> Parse[ReaderMatch | None]:
        """Match at the cursor without moving it. Return None if the pattern does not match."""
        while True:
            position = self._fill_window()
            match = _compiled(pattern).match(self._window, position, partial=not self.ended)
            if not match:
                return None
            if not match.partial:
                return ReaderMatch(match, self._window_start)
            yield from self._wait()

    def accept(self, pattern: str) -> Parse[ReaderMatch | None]:
        """Match at the cursor and move past the match. Return None if there is no match."""
        if match := (yield from self.peek(pattern)):
            self.at = match.end()
        return match

    def expect(self, pattern: str) -> Parse[ReaderMatch]:
        """Match at the cursor and move past the match. Raise Malformed if there is no match."""
        if match := (yield from self.accept(pattern)):
            return match
        raise Malformed

    def until(self, pattern: str, sink: Sink = len) -> Parse[ReaderMatch | None]:
        """Search for the next match and move past it. Return None if the text ends first.

        The text before the match is passed to `sink` as it arrives. The default sink discards it.
        """
        while True:
            position = self._fill_window()
            window = self._window
            match = _compiled(pattern).search(window, position, partial=not self.ended)
            text_end = len(window) - 1 if window.endswith(END) else len(window)
            stop = match.start() if match else text_end
            if stop > position:
                self.at = self._window_start + stop
                sink(window[position:stop])
            if match and not match.partial:
                self.at = self._window_start + match.end()
                return ReaderMatch(match, self._window_start)
            if self.ended:
                return None
            yield from self._wait()

    def through(self, pattern: str, sink: Sink = len) -> Parse[ReaderMatch]:
        """Do as `until` does, but raise Malformed if the text ends before a match."""
        if match := (yield from self.until(pattern, sink)):
            return match
        raise Malformed

    def _fill_window(self) -> int:
        """Make the window hold all text from the cursor on, and return the cursor's index in it."""
        if self._at < self._window_start or self._window_start + len(self._window) < self.length:
            self._window = self.between(self._at, self.length)
            self._window_start = self._at
        return self._at - self._window_start

    def _wait(self) -> Parse[None]:
        """Wait for more text.

        A partial match is scanned again from its start, so a long one, such as endless white
        space, waits until it has grown by an eighth.
        """
        pending = self.length - self._at
        target_length = self.length + (pending // 8 if pending > _SHORT_MATCH_CHARACTERS else 1)
        while self.length < target_length and not self.ended:
            yield


@cache
def _compiled(pattern: str) -> regex.Pattern[str]:
    """Compile a pattern with possessive white space, which cannot backtrack quadratically."""
    return regex.compile(pattern.replace(SPACE, SPACE + "+"))


def escape(text: str) -> str:
    """Return a pattern for exactly this text, valid in both Python and llguidance."""
    return text.translate(_ESCAPES)


def loose(text: str) -> str:
    """Return a pattern for a marker, with any white space between its lines and none around it."""
    return SPACE.join(map(escape, text.strip().split("\n")))
