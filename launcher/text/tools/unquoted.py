"""Reading a value from between two tags, where only the schema says whether it is a string."""

import json
from collections.abc import Callable
from contextlib import suppress

from launcher.text.parsing.reader import SPACE, Malformed, Parse, Reader, Sink
from launcher.text.tools.schema_types import Types
from launcher.text.tools.values import SCALAR, WORDS, Values, quoted, to_json, within_string

_SCALAR_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}


def read_unquoted(
    reader: Reader, write: Sink, types: Types, ending: str, read_text: Callable[[Sink], Parse[None]]
) -> Parse[None]:
    """Read a value through its closing tag, and write it as JSON.

    `ending` is the pattern that follows a value, with the closing tag as its group `close`.
    `read_text` reads a string through its closing tag.
    """
    space = "" if "string" in types else SPACE
    if match := (yield from reader.peek(f"{space}({SCALAR}){space}{ending}")):
        scalar = WORDS.get(match[1], match[1])
        if _SCALAR_TYPES.get(scalar, "number") in types or "string" not in types:
            reader.at = match.end("close")
            write(scalar)
            return
    may_be_nested = types & {"array", "object"} and (yield from reader.peek(SPACE + r"[\[{]"))
    if may_be_nested and "string" not in types:
        yield from Values(reader, write).value()
        reader.at = (yield from reader.expect(SPACE + ending)).end("close")
    elif may_be_nested:
        pieces: list[str] = []
        yield from read_text(pieces.append)
        write(_json_or_string("".join(pieces), types))
    else:
        write('"')
        yield from read_text(within_string(write))
        write('"')


def _json_or_string(text: str, types: Types) -> str:
    """Return `text` as an array or object if it is strict JSON of an allowed type."""
    if ("array" if text.lstrip().startswith("[") else "object") in types:
        with suppress(Malformed, ValueError):
            value = to_json(text)  # which limits the depth
            json.loads(text)  # Python's literals are more likely a string of code here
            return value
    return quoted(text)
