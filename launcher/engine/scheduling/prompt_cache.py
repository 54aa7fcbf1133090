"""The index of the prompt cache. The runner holds the states; this decides which to keep."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.text.tokens import common_prefix

MAX_ENTRIES = 256  # keeps a look-up short


@dataclass(frozen=True)
class Entry:
    key: int
    tokens: "array[int]"
    bytes: int


@dataclass(frozen=True)
class Match:
    source: Entry | None = None
    length: int = 0  # the tokens that `source` can supply
    shared: int = 0  # the longest prefix in common with anything, usable or not


class PromptCache:
    def __init__(self, limit_bytes: int, rewinds: bool) -> None:
        self.limit_bytes = limit_bytes
        self.rewinds = rewinds  # otherwise a state is good only for all of its tokens
        self.entries: dict[int, Entry] = {}  # least recently used first
        self.bytes = 0

    def match(self, tokens: "array[int]", running: Iterable[Entry] = ()) -> Match:
        """The longest reusable prefix. One token is always left to feed."""
        best, shared = Match(), 0
        for entry in [*self.entries.values(), *running] if self.limit_bytes else ():
            length = min(common_prefix(entry.tokens, tokens), len(tokens) - 1)
            shared = max(shared, length)
            if length > best.length and (self.rewinds or length == len(entry.tokens)):
                best = Match(entry, length)
        return Match(best.source, best.length, shared)

    def touch(self, key: int) -> None:
        if key in self.entries:
            self.entries[key] = self.entries.pop(key)

    def wants(self, entry: Entry) -> bool:
        fits = entry.tokens and entry.bytes <= self.limit_bytes
        return bool(fits) and not any(self._covers(old, entry) for old in self.entries.values())

    def add(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self.bytes += entry.bytes

    def keep(self, entry: Entry) -> list[int]:
        """Take over a finished sequence's state. Returns the keys of the states to drop."""
        if not self.wants(entry):
            return [entry.key]
        dropped = [
            self._remove(old) for old in list(self.entries.values()) if self._covers(entry, old)
        ]
        snapshot = None if self.rewinds else self.match(entry.tokens).source
        self.add(entry)
        if snapshot:  # it outlasts this entry, which is useless if the next turn edits the answer
            self.touch(snapshot.key)
        return dropped + self.evict(self.limit_bytes)

    def evict(self, down_to_bytes: int, pinned: Iterable[int] = ()) -> list[int]:
        dropped = []
        for entry in list(self.entries.values()):
            if self.bytes <= down_to_bytes and len(self.entries) < MAX_ENTRIES:
                break
            if entry.key not in pinned:
                dropped.append(self._remove(entry))
        return dropped

    def _covers(self, longer: Entry, shorter: Entry) -> bool:
        if not self.rewinds:
            return longer.tokens == shorter.tokens
        return common_prefix(longer.tokens, shorter.tokens) == len(shorter.tokens)

    def _remove(self, entry: Entry) -> int:
        self.bytes -= self.entries.pop(entry.key).bytes
        return entry.key
