"""A cursor over text that is still being written.

Parsers are generators, which yield when they need more text than has come. So they read like
parsers of a whole string, and where the tokens happen to fall cannot change what they find.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]
Match = regex.Match[str]

END = "\ud800"  # follows the text if the model ended it; no decoded text holds a lone surrogate
SPACE = r"[ \t\r\n]*"

_compiled = cache(regex.compile)


class Malformed(Exception):
    """The text is not what the parser took it for."""


class Reader:
    """A pattern must end in a definite character, since a match is taken as soon as it exists."""

    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.ended = self.cut_off = False

    def add(self, text: str) -> None:
        self.text += text

    def end(self, cut_off: bool) -> None:
        self.ended, self.cut_off = True, cut_off
        self.text += "" if cut_off else END

    def peek(self, pattern: str) -> Parse[Match | None]:
        while True:
            found = _compiled(pattern).match(self.text, self.at, partial=not self.ended)
            if not (found and found.partial):
                return found
            yield

    def accept(self, pattern: str) -> Parse[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> Parse[Match]:
        if found := (yield from self.accept(pattern)):
            return found
        raise Malformed

    def until(self, pattern: str, sink: Sink = len) -> Parse[Match | None]:
        """Pass on the text before the next match as it comes. None if the text ends first."""
        while True:
            found = _compiled(pattern).search(self.text, self.at, partial=not self.ended)
            stop = found.start() if found else len(self.text) - self.text.endswith(END)
            if stop > self.at:
                passed, self.at = self.text[self.at : stop], stop
                sink(passed)
            if found and not found.partial:
                self.at = found.end()
                return found
            if self.ended:
                return None
            yield

    def through(self, pattern: str, sink: Sink = len) -> Parse[Match]:
        if found := (yield from self.until(pattern, sink)):
            return found
        raise Malformed


def escape(text: str) -> str:
    """A pattern for exactly this text, which llguidance reads as Python does."""
    marked = regex.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text)
    return regex.sub(r"[\x00-\x1f]", lambda found: rf"\x{ord(found[0]):02x}", marked)


def loose(text: str) -> str:
    """A pattern for this markup with any white space between its lines, and none around it."""
    return SPACE.join(map(escape, text.strip().split("\n")))
