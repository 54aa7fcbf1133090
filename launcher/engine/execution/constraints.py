"""Holding answers to their grammars: which tokens a row may take next, as a mask on its logits."""

from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np
from llguidance import LLMatcher

from launcher.engine.model.backend import Upload
from launcher.engine.protocol.request import Failure
from launcher.text.matcher import Tables
from launcher.text.vocabulary import Vocabulary

Mask = bytes  # a bit for each token, the lowest first


class Grammars:
    """The tables take up to a second and tens of megabytes, so they wait for the first grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def constraint(self, grammar: str, prompt_length: int) -> "Constraint":
        return Constraint(self._tables, grammar, prompt_length, self._vocabulary.stops)

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self._vocabulary)


class Constraint:
    """One answer's place in its grammar. A new one catches up, so a pause needs nothing saved."""

    def __init__(self, tables: Tables, grammar: str, start: int, stops: Sequence[int]) -> None:
        self._tables, self._grammar, self._stops = tables, grammar, stops
        self._length = start  # of the sequence that it has read

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Made for the first mask, while the device runs the step."""
        return self._tables.matcher(self._grammar)

    @property
    def failure(self) -> Failure | None:
        """A matcher that failed allows only a stop, which must not pass for a finished answer."""
        if not self._matcher.is_error():
            return None
        cause = self._matcher.get_error().partition("\n")[0][:200]
        message = f"The answer could not be held to its schema ({cause}). Simplify the schema."
        return Failure("schema_too_complex", message)

    def masks(self, earlier: Sequence[int], position: int, fed: Sequence[int]) -> list[Mask]:
        """A mask for the token after each of `fed`: the one at `position`, then any guesses.

        The masks after a guess that the grammar forbids are never used, since it cannot be chosen.
        """
        matcher, guesses = self._matcher, fed[1:]
        unread = [*earlier[self._length : position], fed[0]] if self._length <= position else []
        matcher.consume_tokens([token for token in unread if token not in self._stops])
        self._length += len(unread)
        masks = [matcher.compute_bitmask()]
        for guess in guesses:
            if guess in self._stops or not matcher.try_consume_tokens([guess]):
                break
            masks.append(matcher.compute_bitmask())
        matcher.rollback(len(masks) - 1)
        return masks + masks[-1:] * (len(fed) - len(masks))


def mask_logits(logits: mx.array, masks: Sequence[Mask | None], upload: Upload) -> mx.array:
    """Only operations that every backend has precompiled. A row with no mask is left as it is."""
    rows, vocab = logits.shape
    packed = np.full((rows, -(-vocab // 16), 1), 0xFFFF, np.uint16)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row, :, 0] = np.frombuffer(mask, np.uint16, packed.shape[1])
    # CUDA keeps an array of 8 bytes or fewer on the host, so 8 bits would be read slowly.
    bits = upload(packed) & mx.left_shift(1, mx.arange(16, dtype=mx.uint16))
    return mx.where(bits.reshape(rows, -1)[:, :vocab], logits, -mx.inf)
