"""Print a model's answer as it arrives. Its text is never taken for markup or terminal control."""

import sys
from typing import TextIO

import click

# C0 and C1 controls other than tab and line feed, and the marks that reverse the text's direction.
_CONTROLS = [*range(9), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F)]
_CONTROLS += range(0x2066, 0x206A)
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}


def printable(text: str) -> str:
    """Spell out each character that a terminal would obey, such as ESC as `\\x1b`."""
    return text.translate(_ESCAPES)


def note(text: str) -> None:
    """Print a dim line of our own on stderr."""
    click.secho(printable(text), dim=True, err=True)


class AnswerView:
    """Writes the answer to stdout, and the thinking, dimly, to stderr if that is a terminal."""

    def __init__(self, *, exact_in_pipe: bool = False) -> None:
        """With `exact_in_pipe`, a file or another program gets the text unchanged."""
        self._is_exact = exact_in_pipe and not sys.stdout.isatty()
        self._open_line: TextIO | None = None  # the stream whose last line has not been ended
        self._has_return = False  # a carriage return is held back, as it may begin a CRLF
        self._is_thinking = False

    def thinking(self, text: str) -> None:
        if sys.stderr.isatty():
            self._is_thinking = True
            click.secho(self._printable(text), dim=True, nl=False, err=True)
            self._open_line = None if text.endswith("\n") else sys.stderr

    def text(self, text: str) -> None:
        if self._is_thinking:
            self.end_line()
            click.echo(err=True)
            self._is_thinking = False
        sys.stdout.write(text if self._is_exact else self._printable(text))
        sys.stdout.flush()
        self._open_line = None if text.endswith("\n") else sys.stdout

    def end_line(self) -> None:
        if self._open_line:
            print(file=self._open_line, flush=True)
            self._open_line = None

    def _printable(self, text: str) -> str:
        text = ("\r" if self._has_return else "") + text
        self._has_return = text.endswith("\r")
        return printable(text.removesuffix("\r").replace("\r\n", "\n"))
