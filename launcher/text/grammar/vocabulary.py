"""The bytes of every token, in the compact form that goes to the engine for grammars."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from launcher.text.mlx_lm_compat import byte_decoder

_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Vocabulary:
    """A token with no bytes is one that no grammar allows, except that `stops` end an answer."""

    data: bytes
    lengths: "array[int]"
    stops: tuple[int, ...]

    def tokens(self) -> list[bytes]:
        ends = accumulate(self.lengths, initial=0)
        return [self.data[start:stop] for start, stop in pairwise(ends)]


def spell_vocabulary(
    tokenizer: Any, size: int, hidden: Collection[int], stops: Collection[int]
) -> Vocabulary:
    added = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items()}
    byte_level = "Ġ" in "".join(tokenizer.tokenize("a a"))
    table = {ord(character): byte for character, byte in byte_decoder().items()}

    def spell(token: int, piece: str | None) -> bytes:
        if not piece or token in hidden or token in stops:
            return b""
        if token in added:
            return added[token].encode()
        if byte_level:
            return piece.translate(table).encode("latin-1", "ignore")
        if len(piece) == 6 and piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    data, lengths, known = bytearray(), array("H"), min(size, len(tokenizer))
    for first in range(0, known, _BATCH_TOKENS):
        tokens = list(range(first, min(first + _BATCH_TOKENS, known)))
        for spelled in map(spell, tokens, tokenizer.convert_ids_to_tokens(tokens)):
            data += spelled
            lengths.append(len(spelled))
    lengths.extend([0] * (size - known))
    return Vocabulary(bytes(data), lengths, tuple(sorted(stop for stop in stops if stop < size)))
