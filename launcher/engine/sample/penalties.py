"""Count on the host the tokens that a sequence's penalties apply to."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from launcher.engine.model.sampling import TokenCounts


class TokenHistory:
    """The distinct tokens of one sequence, and their occurrences as `TokenCounts` encodes them.

    It counts only tokens that the scheduler has accepted, so it never needs to be rolled back.
    """

    def __init__(
        self, tokens: Sequence[int], prompt_length: int, counts_prompt: bool, vocab_size: int
    ) -> None:
        all_ids = np.array(tokens, np.int32)
        occurrences = 2 * np.bincount(all_ids[prompt_length:], minlength=vocab_size)[:vocab_size]
        if counts_prompt:
            prompt_ids = all_ids[:prompt_length]
            occurrences[prompt_ids[prompt_ids < vocab_size]] |= 1
        (token_ids,) = occurrences.nonzero()
        self.token_ids = array("I", token_ids.tolist())  # ascending
        self.occurrences = array("I", occurrences[token_ids].tolist())
        self._num_counted = len(tokens)

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Count the tokens that were added to the completion since the last call."""
        for token_id in tokens[self._num_counted :]:
            index = bisect_left(self.token_ids, token_id)
            if index == len(self.token_ids) or self.token_ids[index] != token_id:
                self.token_ids.insert(index, token_id)
                self.occurrences.insert(index, 0)
            self.occurrences[index] += 2
        self._num_counted = len(tokens)


def token_counts(histories: Sequence[TokenHistory | None]) -> TokenCounts | None:
    """Join the histories of a step's rows. Return None if no row has one."""
    present = [history for history in histories if history]
    if not present:
        return None
    return TokenCounts(
        np.array([len(history.token_ids) if history else 0 for history in histories]),
        np.frombuffer(b"".join(history.token_ids for history in present), np.uint32),
        np.frombuffer(b"".join(history.occurrences for history in present), np.uint32),
    )
