"""Reading a value and writing it as JSON, piece by piece.

Models write JSON, Python's literals, and strings with raw line breaks. The output is always JSON,
and a number keeps its digits.
"""

import json

from launcher.text.parsing.reader import END, SPACE, Malformed, Parse, Reader, Sink, escape

MAX_DEPTH = 100
WORDS = {"true": "true", "false": "false", "null": "null"}
WORDS |= {"True": "true", "False": "false", "None": "null"}
SCALAR = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|" + "|".join(WORDS)

_BARE_KEY = r"([^:{}]{1,256}):"
# An unquoted string, which ends at a closing bracket or at the next `, key:`.
_BARE_TEXT = r"""([^\s,{}\[\]<>"'][^\n,{}\[\]<>]{0,255})(?:[\]}]|, ?[\w-]{1,64}:)"""
_ESCAPE = r"""(["\\/bfnrt]|u[0-9a-fA-F]{4})|x([0-9a-f]{2})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4})|'"""


def quoted(text: str) -> str:
    """Return a text as a JSON string."""
    return json.dumps(text, ensure_ascii=False)


def within_string(write: Sink) -> Sink:
    """Return a sink that escapes its text for the inside of a JSON string."""
    return lambda text: write(quoted(text)[1:-1])


def to_json(text: str) -> str:
    """Return the one value that `text` holds as JSON, or raise Malformed."""
    reader = Reader()
    reader.add(text.encode(errors="backslashreplace").decode())  # escapes lone surrogates
    reader.end(cut_off=False)
    pieces: list[str] = []
    # A parser yields only to wait for more text, so here one `next` runs it to its end.
    next(Values(reader, pieces.append).value(), None)
    next(reader.expect(SPACE + END), None)
    return "".join(pieces)


class Values:
    """Reads JSON or Python values from `reader`, and streams them to `write` as JSON.

    `quote` is a format's own string delimiter, such as Gemma's. Strings within it have no escapes,
    and such a format's keys are unquoted.
    """

    def __init__(self, reader: Reader, write: Sink, quote: str = "") -> None:
        self._reader = reader
        self._write = write
        self._quote = escape(quote)
        self._quotes = "|".join(filter(None, ["\"|'", self._quote]))
        self._after_quote = r"[,:\]}]"  # what must follow the mark that ends a string

    def value(self, depth: int = 0) -> Parse[None]:
        """Read one value of any type."""
        match = yield from self._reader.accept(rf"{SPACE}([\[({{]|{self._quotes})")
        if depth > MAX_DEPTH:
            raise Malformed
        if not match:
            yield from self._scalar()
        elif match[1] == "{":
            self._write("{")
            yield from self.members(depth)
            self._write("}")
        elif match[1] in "[(":
            self._write("[")
            yield from self._items(depth, r"\]" if match[1] == "[" else r"\)")
            self._write("]")
        else:
            yield from self._string(match[1])

    def keywords(self) -> Parse[None]:
        """Read `key=value` pairs from after a parenthesis through the closing one."""
        self._after_quote = r"[,:\]})]"
        separator = ""
        while not (yield from self._reader.accept(SPACE + r"\)")):
            key = yield from self._reader.expect(rf"{SPACE}([^\s=:,()'\"]{{1,256}}){SPACE}[=:]")
            self._write(f"{separator}{quoted(key[1])}: ")
            yield from self.value(1)
            yield from self._comma(r"\)")
            separator = ", "

    def members(self, depth: int = 0) -> Parse[None]:
        """Read an object from after its opening brace through its closing one. Write no braces."""
        separator = ""
        while not (yield from self._reader.accept(SPACE + r"\}")):
            self._write(separator)
            yield from self._key()
            self._write(": ")
            yield from self.value(depth + 1)
            yield from self._comma(r"\}")
            separator = ", "

    def _items(self, depth: int, closing: str) -> Parse[None]:
        """Read an array from after its opening bracket through `closing`. Write no brackets."""
        separator = ""
        while not (yield from self._reader.accept(SPACE + closing)):
            self._write(separator)
            yield from self.value(depth + 1)
            yield from self._comma(closing)
            separator = ", "

    def _scalar(self) -> Parse[None]:
        """Read a number or a word. Gemma sometimes leaves its quote marks off a short string."""
        reader = self._reader
        if match := (yield from reader.peek(rf"{SPACE}({SCALAR}){SPACE}[,\])}}<{END}]")):
            self._write(WORDS.get(match[1], match[1]))
        elif self._quote and (match := (yield from reader.peek(SPACE + _BARE_TEXT))):
            self._write(quoted(match[1].rstrip()))
        else:
            raise Malformed
        reader.at = match.end(1)

    def _comma(self, closing: str) -> Parse[None]:
        """Read the comma after a value, unless `closing` follows."""
        if not (yield from self._reader.peek(SPACE + closing)):
            yield from self._reader.expect(SPACE + ",")

    def _key(self) -> Parse[None]:
        """Read an object's key and the colon after it."""
        if match := (yield from self._reader.accept(f"{SPACE}({self._quotes})")):
            yield from self._string(match[1])
            yield from self._reader.expect(SPACE + ":")
        elif self._quote:
            self._write(quoted((yield from self._reader.expect(SPACE + _BARE_KEY))[1]))
        else:
            raise Malformed

    def _string(self, quote: str) -> Parse[None]:
        """Read a string from after its opening `quote`, which may begin a Python triple quote."""
        reader = self._reader
        write_text = within_string(self._write)
        self._write('"')
        if len(quote) > 1:  # the format's own quote token, such as Gemma's
            match = yield from reader.through(
                rf"({self._quote}){SPACE}{self._after_quote}", write_text
            )
            reader.at = match.end(1)
        else:
            if (yield from reader.accept(quote * 2)):
                quote *= 3
            while (yield from reader.through(rf"\\|{quote}", write_text))[0] != quote:
                yield from self._escape()
        self._write('"')

    def _escape(self) -> Parse[None]:
        """Read what follows a backslash. One that escapes nothing stands for itself."""
        escaped = yield from self._reader.accept(_ESCAPE)
        if not escaped:
            self._write("\\\\")
        elif escaped[1]:
            self._write("\\" + escaped[1])
        else:
            code = escaped[2] or escaped[3]
            self._write(json.dumps(chr(int(code, 16)) if code else "'")[1:-1])
