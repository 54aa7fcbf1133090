"""Incremental detokenization: turning tokens into whole characters, one token at a time."""

from collections.abc import Callable, Sequence

_MAX_PENDING_TOKENS = 16  # bytes that form no character after this many tokens never will


class Detokenizer:
    """Decodes each token together with the previous ones, since characters and spaces span tokens.

    `before` is the end of the prompt, if the completion continues the prompt's text.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = [] if decode(before).endswith("\ufffd") else list(before)
        self._num_emitted_tokens = len(self._tokens)
        self._num_emitted_characters = len(decode(self._tokens))

    def add(self, token: int | None) -> str:
        """Return the new text, holding back an incomplete character. Pass None to flush."""
        if token is not None:
            self._tokens.append(token)
        if len(self._tokens) == self._num_emitted_tokens:
            return ""
        text = self._decode(self._tokens)
        num_pending = len(self._tokens) - self._num_emitted_tokens
        unfinished = text.endswith("\ufffd") and num_pending < _MAX_PENDING_TOKENS
        if unfinished and token is not None:
            return ""
        new_text = text[self._num_emitted_characters :]
        self._tokens = self._tokens[self._num_emitted_tokens :]
        self._num_emitted_tokens = len(self._tokens)
        self._num_emitted_characters = len(self._decode(self._tokens))
        return new_text
