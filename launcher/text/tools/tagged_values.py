"""Reading the arguments of a call whose values lie between tags.

Strings are not escaped, so one may hold the format's own tags, as when an agent edits a parser.
"""

from dataclasses import dataclass

import regex

from launcher.text.parsing.reader import NEVER, SPACE, Malformed, Parse, Reader, ReaderMatch, Sink
from launcher.text.tools.calls import Calls
from launcher.text.tools.schema_types import ANY_TYPE, Types
from launcher.text.tools.signatures import Signature
from launcher.text.tools.unquoted import read_unquoted
from launcher.text.tools.values import quoted


@dataclass(frozen=True)
class TagPatterns:
    """The patterns of one format. Those that end a value have its closing tag as group `close`."""

    key: str  # with the groups `key`, and `string` or `json` if the tag gives the type
    value_open: str  # may follow a key, and is no part of the value
    string_end: str
    json_end: str  # of a value that cannot be a string
    after_call: str  # the tags that end a call, up to the next one or the end of the text
    unclosed_key: str = NEVER  # the next key, after a string that has no closing tag
    unclosed_call_end: str = NEVER  # likewise the end of the call


class TaggedValues:
    """Reads one call's arguments, and writes them as the members of a JSON object."""

    def __init__(
        self, reader: Reader, calls: Calls, signature: Signature, tags: TagPatterns
    ) -> None:
        self._reader = reader
        self._calls = calls
        self._signature = signature
        self._tags = tags
        self._keys_read: set[str] = set()

    def read_all(self) -> Parse[None]:
        while found := (yield from self._reader.accept(SPACE + self._tags.key)):
            types = self._signature.member(found["key"]).types
            if found["string"]:
                types = frozenset({"string"})
            elif found["json"]:
                types = ANY_TYPE - {"string"}
            yield from self.read_one(found["key"], types)

    def read_one(self, key: str, types: Types) -> Parse[None]:
        """Read an argument from after its key."""
        reader, tags = self._reader, self._tags
        self._calls.write(f"{', ' if self._keys_read else ''}{quoted(key)}: ")
        self._keys_read.add(key)
        yield from reader.accept(tags.value_open)
        ending = tags.string_end if "string" in types else tags.json_end
        yield from read_unquoted(reader, self._calls.write, types, ending, self._read_string)

    def _read_string(self, sink: Sink) -> Parse[None]:
        reader, tags = self._reader, self._tags
        if self._calls.held:  # the grammar has ended the string at the first closing tag
            reader.at = (yield from reader.through(tags.string_end, sink)).end("close")
            return
        ending = f"{tags.string_end}|(?P<unclosed>{tags.unclosed_key}|{tags.unclosed_call_end})"
        quotes_a_key = False
        while True:
            start = reader.at
            found = yield from reader.through(ending, sink)
            quotes_a_key |= bool(regex.search(tags.key, reader.between(start, found.start())))
            reader.at = found.end("close")
            if found["unclosed"] and not self._may_follow(found):
                is_quoted = True
            elif found["unclosed"] or quotes_a_key:
                is_quoted = yield from self._is_closed_later()
            else:
                is_quoted = yield from self._is_closed_next()
            if not is_quoted:
                return
            sink(found["close"])

    def _may_follow(self, found: ReaderMatch) -> bool:
        """Return whether the tag after an unclosed string is one that this call still lacks."""
        key = found["key"]
        return key is None or (self._signature.declares(key) and key not in self._keys_read)

    def _is_closed_next(self) -> Parse[bool]:
        """Return whether the next tag closes a value, which shows that the last one did not."""
        reader, tags = self._reader, self._tags
        start = reader.at
        found = yield from reader.until(f"{tags.string_end}|{tags.key}")
        reader.at = start
        if not found and reader.cut_off and not (yield from reader.peek(tags.after_call)):
            raise Malformed
        return bool(found and found["close"])

    def _is_closed_later(self) -> Parse[bool]:
        """Return whether a later closing tag would close nothing if the string ended here.

        The answer for every tag on the way is kept, so the rest of the turn is scanned only once.
        """
        reader, tags = self._reader, self._tags
        start = reader.at
        if start in reader.is_quoted_at:
            return reader.is_quoted_at[start]
        depth = 0
        depths = {start: depth}  # at each place where a string might end
        key_starts: dict[str, int] = {}  # within the current call
        repeated_keys = []
        pattern = f"{tags.string_end}|(?P<opens>{tags.key})|{tags.unclosed_call_end}"
        while depth >= 0 and (found := (yield from reader.until(pattern))):
            if found["opens"]:
                if found["key"] in key_starts:
                    repeated_keys.append(key_starts.pop(found["key"]))
                if reader.between(found.start() - 1, found.start()) == "\n":
                    key_starts[found["key"]] = found.start()
                    depths[found.start()] = depth
                depth += 1
                continue
            reader.at = found.end("close")
            depth -= found["close"] != "\n"
            depths[reader.at] = depth
            if found["key"] is None:
                key_starts.clear()
        reader.at = start
        if depth >= 0 and reader.cut_off:
            raise Malformed
        lowest_later = depth
        for position in reversed(depths):
            if depths[position] >= 0:
                reader.is_quoted_at[position] = lowest_later < depths[position]
            lowest_later = min(lowest_later, depths[position])
        # A key that the call gives again later was no argument the first time.
        reader.is_quoted_at.update(dict.fromkeys(repeated_keys, True))
        return reader.is_quoted_at[start]
