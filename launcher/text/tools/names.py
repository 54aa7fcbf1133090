"""Resolving a variant of a tool's name, such as `mcp:save_note`, to the offered tool."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

import regex

_NAMESPACE_SEPARATOR = regex.compile(r"[:./]|__")
_MAX_SEGMENTS = 8

Segments = tuple[str, ...]


class ToolNames:
    """Matches names that differ in case, in `-` and `_`, or in that one has a namespace prefix."""

    def __init__(self, offered: Collection[str]) -> None:
        self._offered = offered

    def resolve(self, written: str) -> str | None:
        """Return the offered name that is meant, or None unless there is exactly one."""
        if written in self._offered:
            return written
        segments = _segments(written)
        by_spelling, by_segments, by_suffix = self._indexes
        candidates = by_spelling.get("".join(segments))
        if not candidates:
            # Two candidates are enough to show that the name is ambiguous.
            candidates = by_suffix.get(segments, [])[:2]
            for suffix in _suffixes(segments):
                candidates += by_segments.get(suffix, [])[:2]
        return candidates[0] if len(candidates) == 1 else None

    @cached_property
    def _indexes(
        self,
    ) -> tuple[dict[str, list[str]], dict[Segments, list[str]], dict[Segments, list[str]]]:
        """The offered names by normalized spelling, by segments, and by each suffix of those."""
        by_spelling = defaultdict(list)
        by_segments = defaultdict(list)
        by_suffix = defaultdict(list)
        for name in self._offered:
            if segments := _segments(name):
                by_spelling["".join(segments)].append(name)
                by_segments[segments].append(name)
                for suffix in _suffixes(segments):
                    by_suffix[suffix].append(name)
        return by_spelling, by_segments, by_suffix


def _segments(name: str) -> Segments:
    """Split a name into its namespaces and base name, ignoring case, `-` and `_`."""
    parts = _NAMESPACE_SEPARATOR.split(name.strip().casefold())
    return tuple(filter(None, (part.replace("-", "").replace("_", "") for part in parts)))


def _suffixes(segments: Segments) -> list[Segments]:
    """List what is left of a name when some of its namespaces are taken off."""
    return [segments[-count:] for count in range(1, min(len(segments), _MAX_SEGMENTS))]
