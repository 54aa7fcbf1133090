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
    json_end: str  # ends a value that cannot be a string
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
        """Read the remaining arguments. A tag that states a type overrides the schema."""
        while match := (yield from self._reader.accept(SPACE + self._tags.key)):
            types = self._signature.member(match["key"]).types
            if match["string"]:
                types = frozenset({"string"})
            elif match["json"]:
                types = ANY_TYPE - {"string"}
            yield from self.read_one(match["key"], types)

    def read_one(self, key: str, types: Types) -> Parse[None]:
        """Read an argument from after its key."""
        reader = self._reader
        tags = self._tags
        self._calls.write(f"{', ' if self._keys_read else ''}{quoted(key)}: ")
        self._keys_read.add(key)
        yield from reader.accept(tags.value_open)
        ending = tags.string_end if "string" in types else tags.json_end
        yield from read_unquoted(reader, self._calls.write, types, ending, self._read_string)

    def _read_string(self, sink: Sink) -> Parse[None]:
        """Read a string through the tag that really ends it. A tag that it only quotes is text."""
        reader = self._reader
        tags = self._tags
        if self._calls.is_constrained:  # the grammar has ended the string at the first closing tag
            reader.at = (yield from reader.through(tags.string_end, sink)).end("close")
            return
        ending = f"{tags.string_end}|(?P<unclosed>{tags.unclosed_key}|{tags.unclosed_call_end})"
        quotes_a_key = False
        while True:
            start = reader.at
            match = yield from reader.through(ending, sink)
            quotes_a_key |= bool(regex.search(tags.key, reader.between(start, match.start())))
            reader.at = match.end("close")
            if match["unclosed"] and not self._may_follow(match):
                is_quoted = True
            elif match["unclosed"] or quotes_a_key:
                is_quoted = yield from self._is_closed_later()
            else:
                is_quoted = yield from self._is_closed_next()
            if not is_quoted:
                return
            sink(match["close"])

    def _may_follow(self, match: ReaderMatch) -> bool:
        """Return whether the tag after an unclosed string is one that this call still lacks."""
        key = match["key"]
        return key is None or (self._signature.declares(key) and key not in self._keys_read)

    def _is_closed_next(self) -> Parse[bool]:
        """Return whether the next tag closes a value, which shows that the last one did not."""
        reader = self._reader
        tags = self._tags
        start = reader.at
        match = yield from reader.until(f"{tags.string_end}|{tags.key}")
        reader.at = start
        if not match and reader.cut_off and not (yield from reader.peek(tags.after_call)):
            raise Malformed
        return bool(match and match["close"])

    def _is_closed_later(self) -> Parse[bool]:
        """Return whether a later closing tag would be unmatched if the string ended here.

        If so, the tag at the cursor is quoted text. The result for every tag on the way is cached,
        so the rest of the turn is scanned only once.
        """
        reader = self._reader
        tags = self._tags
        start = reader.at
        if start in reader.is_quoted_at:
            return reader.is_quoted_at[start]
        depth = 0
        depths = {start: depth}  # at each place where a string might end
        key_starts: dict[str, int] = {}  # within the current call
        repeated_keys = []
        pattern = f"{tags.string_end}|(?P<opens>{tags.key})|{tags.unclosed_call_end}"
        while depth >= 0 and (match := (yield from reader.until(pattern))):
            if match["opens"]:
                if match["key"] in key_starts:
                    repeated_keys.append(key_starts.pop(match["key"]))
                if reader.between(match.start() - 1, match.start()) == "\n":
                    key_starts[match["key"]] = match.start()
                    depths[match.start()] = depth
                depth += 1
                continue
            reader.at = match.end("close")
            if match["close"] != "\n":  # a line break stands for a closing tag that is missing
                depth -= 1
            depths[reader.at] = depth
            if match["key"] is None:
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
