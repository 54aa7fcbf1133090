"""Where later prompts part from this one: the places to snapshot state that cannot be cut back."""

from array import array
from collections.abc import Callable, Iterable

from launcher.text.tokens import common_prefix

_WINDOW_CHARACTERS = 256  # a text's tokens do not depend on characters further away than this
_WORTHWHILE_TOKENS = 12  # to read fewer again costs less than a second snapshot
_COMPARED_CHARACTERS = 4096

Encode = Callable[[str], list[int]]


def find_boundaries(
    text: str, tokens: "array[int]", sequels: Iterable[str], encode: Encode
) -> tuple[int, ...]:
    kept: list[int] = []
    for at in sorted(_shared_tokens(text, tokens, sequel, encode) for sequel in sequels):
        at = min(at, len(tokens) - 1)
        if at > 0 and (not kept or at - kept[-1] >= _WORTHWHILE_TOKENS):
            kept.append(at)
    return tuple(kept)


def _shared_tokens(text: str, tokens: "array[int]", other: str, encode: Encode) -> int:
    """Encodes only the side of the fork that is shorter, since prompts can be long."""
    fork = _shared_characters(text, other)
    start = max(fork - _WINDOW_CHARACTERS, 0) if 2 * fork > len(text) else 0
    ours = array("i", encode(text[start:])) if start else tokens
    theirs = array("i", encode(other[start : fork + _WINDOW_CHARACTERS]))
    return len(tokens) - len(ours) + common_prefix(ours, theirs)


def _shared_characters(text: str, other: str) -> int:
    """Return the length of the common prefix, without a copy of either whole text."""
    for start in range(0, len(text), _COMPARED_CHARACTERS):
        ours = text[start : start + _COMPARED_CHARACTERS]
        theirs = other[start : start + _COMPARED_CHARACTERS]
        if ours != theirs:
            return start + common_prefix(_characters(ours), _characters(theirs))
    return len(text)


def _characters(text: str) -> "array[int]":
    return array("i", text.encode("utf-32-le"))
