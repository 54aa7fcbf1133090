"""The bytes of every token, in the compact form that goes to the engine."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from launcher.text.mlx_lm_compat import byte_decoder

_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Vocabulary:
    """The bytes of all tokens, concatenated in `data`, with each token's length in `lengths`.

    No grammar allows a token that has no bytes, except that the tokens in `stops` end a completion.
    """

    data: bytes
    lengths: "array[int]"
    stops: tuple[int, ...]

    def tokens(self) -> list[bytes]:
        return [self.data[start:stop] for start, stop in pairwise(self._starts)]

    def spelling(self, token: int) -> bytes:
        """Return one token's bytes. An id outside the vocabulary has none."""
        if token >= len(self.lengths):
            return b""
        return self.data[self._starts[token] : self._starts[token + 1]]

    @cached_property
    def _starts(self) -> "array[int]":
        return array("I", accumulate(self.lengths, initial=0))


def spell_vocabulary(
    tokenizer: Any, size: int, hidden: Collection[int], stops: Collection[int]
) -> Vocabulary:
    """Find the bytes of each of `size` token ids. Hidden, stop and unused ids get none."""
    added_tokens = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items()}
    byte_level = "Ġ" in "".join(tokenizer.tokenize("a a"))
    table = {ord(character): byte for character, byte in byte_decoder().items()}

    def spell(token: int, piece: str | None) -> bytes:
        if not piece or token in hidden or token in stops:
            return b""
        if token in added_tokens:
            return added_tokens[token].encode()
        if byte_level:
            return piece.translate(table).encode("latin-1", "ignore")
        if len(piece) == 6 and piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    data = bytearray()
    lengths = array("H")
    num_known = min(size, len(tokenizer))
    for first in range(0, num_known, _BATCH_TOKENS):
        tokens = list(range(first, min(first + _BATCH_TOKENS, num_known)))
        for spelled in map(spell, tokens, tokenizer.convert_ids_to_tokens(tokens)):
            data += spelled
            lengths.append(len(spelled))
    lengths.extend([0] * (size - num_known))
    return Vocabulary(bytes(data), lengths, tuple(sorted(stop for stop in stops if stop < size)))
