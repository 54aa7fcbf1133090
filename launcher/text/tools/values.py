"""Reading a value and writing it as JSON, piece by piece.

Models write JSON, Python's literals, and strings with raw line breaks. What comes out is always
JSON, and a number keeps its digits.
"""

import json

from launcher.text.reader import SPACE, Malformed, Parse, Reader, Sink, escape

MAX_DEPTH = 100
WORDS = {"true": "true", "false": "false", "null": "null"}
WORDS |= {"True": "true", "False": "false", "None": "null"}
SCALAR = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|" + "|".join(WORDS)

_ESCAPE = r"""(["\\/bfnrt]|u[0-9a-fA-F]{4})|x([0-9a-f]{2})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4})|'"""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def within_string(write: Sink) -> Sink:
    return lambda text: write(quoted(text)[1:-1])


class Values:
    """`quote` is a format's own mark around a string without escapes. Its keys are then bare."""

    def __init__(self, reader: Reader, write: Sink, quote: str = "") -> None:
        self._reader, self._write, self._quote = reader, write, escape(quote)
        self._quotes = "|".join(filter(None, ["\"|'", self._quote]))

    def value(self, depth: int = 0) -> Parse[None]:
        found = yield from self._reader.accept(rf"{SPACE}([\[{{]|{self._quotes})")
        if depth > MAX_DEPTH:
            raise Malformed
        if not found:
            scalar = yield from self._reader.expect(rf"{SPACE}({SCALAR})[^\w.+-]")
            self._reader.at = scalar.end(1)
            self._write(WORDS.get(scalar[1], scalar[1]))
        elif found[1] in "[{":
            self._write(found[1])
            yield from (self.members(depth) if found[1] == "{" else self._items(depth))
            self._write("}" if found[1] == "{" else "]")
        else:
            yield from self._string(found[1])

    def members(self, depth: int = 0) -> Parse[None]:
        """Reads from after an object's first brace through its last, and writes neither."""
        separator = ""
        while not (yield from self._reader.accept(SPACE + r"\}")):
            self._write(separator)
            yield from self._key()
            self._write(": ")
            yield from self.value(depth + 1)
            yield from self._comma(r"\}")
            separator = ", "

    def _items(self, depth: int) -> Parse[None]:
        separator = ""
        while not (yield from self._reader.accept(SPACE + r"\]")):
            self._write(separator)
            yield from self.value(depth + 1)
            yield from self._comma(r"\]")
            separator = ", "

    def _comma(self, closing: str) -> Parse[None]:
        if not (yield from self._reader.peek(SPACE + closing)):
            yield from self._reader.expect(SPACE + ",")

    def _key(self) -> Parse[None]:
        if found := (yield from self._reader.accept(f"{SPACE}({self._quotes})")):
            yield from self._string(found[1])
            yield from self._reader.expect(SPACE + ":")
        elif self._quote:
            self._write(quoted((yield from self._reader.expect(SPACE + "([^:{}]{1,256}):"))[1]))
        else:
            raise Malformed

    def _string(self, quote: str) -> Parse[None]:
        reader, text = self._reader, within_string(self._write)
        self._write('"')
        if len(quote) > 1:
            found = yield from reader.through(rf"({self._quote}){SPACE}[,:\]}}]", text)
            reader.at = found.end(1)
        else:
            while (yield from reader.through(rf"[\\{quote}]", text))[0] != quote:
                escaped = yield from reader.accept(_ESCAPE)
                if not escaped:
                    text("\\")
                elif escaped[1]:
                    self._write("\\" + escaped[1])
                else:
                    code = escaped[2] or escaped[3]
                    self._write(json.dumps(chr(int(code, 16)) if code else "'")[1:-1])
        self._write('"')
