"""Guessing the next tokens from an earlier passage that the answer is repeating."""

from array import array

import numpy as np

MIN_MATCH = 3  # a shorter repeat is mostly chance
_MAX_MATCH = 24


def propose_ngram(tokens: "array[int]", most: int) -> "array[int]":
    """What followed the latest of the longest earlier matches of the tokens' end.

    The longer the match, the more is guessed: as many tokens as it has, up to `most`.
    """
    ids = np.frombuffer(tokens, np.int32)
    ends, matched = np.flatnonzero(ids[:-1] == ids[-1]), 1
    while matched < min(_MAX_MATCH, len(ids) - 1):
        longer = ends[ends >= matched]
        longer = longer[ids[longer - matched] == ids[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < MIN_MATCH:
        return tokens[:0]
    count = min(most, matched)
    following = tokens[ends[-1] + 1 : ends[-1] + 1 + count]
    return (following * count)[:count]  # a match that runs into the end is a loop
