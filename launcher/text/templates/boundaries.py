"""Predicting where later prompts will diverge from this one.

Recurrent and sliding-window state cannot be trimmed to a shorter prefix. The prompt cache can reuse
it only from a snapshot, so the engine takes one at each of these boundaries.
"""

from array import array
from collections.abc import Callable, Iterable

from launcher.text.tokens import common_prefix

_WINDOW_CHARACTERS = 256  # a text's tokens do not depend on characters further away than this
_MIN_GAP_TOKENS = 12  # to prefill fewer again costs less than a second snapshot
_COMPARED_CHARACTERS = 4096

Encode = Callable[[str], list[int]]


def find_boundaries(
    text: str, tokens: "array[int]", continuations: Iterable[str], encode: Encode
) -> tuple[int, ...]:
    """Return the token positions at which the likely later prompts diverge from `text`.

    A position that closely follows another is left out.
    """
    boundaries: list[int] = []
    for position in sorted(
        _shared_tokens(text, tokens, continuation, encode) for continuation in continuations
    ):
        position = min(position, len(tokens) - 1)
        if position > 0 and (not boundaries or position - boundaries[-1] >= _MIN_GAP_TOKENS):
            boundaries.append(position)
    return tuple(boundaries)


def _shared_tokens(text: str, tokens: "array[int]", other_text: str, encode: Encode) -> int:
    """Return the number of leading tokens that two texts share.

    Prompts can be long, so only the shorter side of the point of divergence is tokenized.
    """
    fork = _shared_characters(text, other_text)
    start = max(fork - _WINDOW_CHARACTERS, 0) if 2 * fork > len(text) else 0
    ours = array("i", encode(text[start:])) if start else tokens
    theirs = array("i", encode(other_text[start : fork + _WINDOW_CHARACTERS]))
    return len(tokens) - len(ours) + common_prefix(ours, theirs)


def _shared_characters(text: str, other_text: str) -> int:
    """Return the length of the common prefix, without a copy of either whole text."""
    for start in range(0, len(text), _COMPARED_CHARACTERS):
        ours = text[start : start + _COMPARED_CHARACTERS]
        theirs = other_text[start : start + _COMPARED_CHARACTERS]
        if ours != theirs:
            return start + common_prefix(_characters(ours), _characters(theirs))
    return len(text)


def _characters(text: str) -> "array[int]":
    return array("i", text.encode("utf-32-le"))
