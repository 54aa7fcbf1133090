"""Turning tokens into whole characters, one token at a time."""

from collections.abc import Callable, Sequence

_MAX_HELD_TOKENS = 16  # bytes that are still no character by then never will be


class Detokenizer:
    """Decodes each token after the ones before it, since spaces and characters span tokens."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = [] if decode(before).endswith("\ufffd") else list(before)
        self._read = len(self._tokens)
        self._known = len(decode(self._tokens))

    def add(self, token: int | None) -> str:
        """None flushes what is held."""
        self._tokens += [] if token is None else [token]
        if len(self._tokens) == self._read:
            return ""
        text = self._decode(self._tokens)
        unfinished = text.endswith("\ufffd") and len(self._tokens) - self._read < _MAX_HELD_TOKENS
        if unfinished and token is not None:
            return ""
        new, self._tokens = text[self._known :], self._tokens[self._read :]
        self._read, self._known = len(self._tokens), len(self._decode(self._tokens))
        return new
