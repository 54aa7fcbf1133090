"""Prompt-lookup speculation: draft tokens from an earlier passage that the sequence repeats."""

from array import array

import numpy as np

MIN_NGRAM = 3  # a shorter repeat is mostly chance
_MAX_NGRAM = 24


def propose_ngram(tokens: "array[int]", max_draft_tokens: int) -> "array[int]":
    """Find the longest suffix of `tokens` that occurred earlier, and return what followed it.

    Of several occurrences, the latest is used. A longer match is trusted further: the draft is as
    long as the match, up to `max_draft_tokens`.
    """
    token_ids = np.frombuffer(tokens, np.int32)
    match_ends = np.flatnonzero(token_ids[:-1] == token_ids[-1])
    ngram_size = 1
    while ngram_size < min(_MAX_NGRAM, len(token_ids) - 1):
        longer_ends = match_ends[match_ends >= ngram_size]
        longer_ends = longer_ends[token_ids[longer_ends - ngram_size] == token_ids[-1 - ngram_size]]
        if not len(longer_ends):
            break
        match_ends = longer_ends
        ngram_size += 1
    if ngram_size < MIN_NGRAM:
        return tokens[:0]
    num_draft_tokens = min(max_draft_tokens, ngram_size)
    start = match_ends[-1] + 1
    following = tokens[start : start + num_draft_tokens]
    # If the continuation runs into the end of `tokens`, the text is looping: repeat the loop.
    return (following * num_draft_tokens)[:num_draft_tokens]
