"""Select from rows of logits with MLX's own operations, and without sorting a whole row.

On Metal and CUDA, `mx.partition` and `mx.topk` are a full merge sort, and `mx.cumsum` gives a row
to a single thread group. So a row is cut into tiles, and only the tiles that matter are opened.
"""

import mlx.core as mx

from launcher.engine.sample.gather import row_starts, take_along_rows

TILE = 128  # 262,144 tokens make 2,048 tiles, the most that Metal sorts with one kernel

# A radix select reads a key of 30 bits in three digits. The key is the distance below the largest
# logit, up to 64 temperatures. Its steps are as fine as those of a float32 probability.
_DIGIT_BITS = 10
_NUM_DIGITS = 3
_KEYS_PER_UNIT = 2.0**24
_MAX_DISTANCE = 63.99


def to_tiles(logits: mx.array) -> mx.array:
    """Reshape logits to `[rows, tiles, TILE]`, padding them with -inf."""
    if padding := -logits.shape[1] % TILE:
        logits = mx.pad(logits, [(0, 0), (0, padding)], constant_values=-mx.inf)
    return logits.reshape(len(logits), -1, TILE)


def top_tokens(tiles: mx.array, tile_maxima: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Return the ids and logits of each row's `k` best tokens, best first, the lower id on a tie.

    They all lie in the `k` tiles with the largest maxima, so only those are sorted.
    """
    best_tiles = mx.sort(mx.argsort(-tile_maxima)[:, :k])
    candidates = take_along_rows(tiles, best_tiles).flatten(1)
    columns = mx.argsort(-candidates)[:, :k]
    token_ids = take_along_rows(best_tiles, columns // TILE) * TILE + columns % TILE
    return token_ids, take_along_rows(candidates, columns)


def search(weights: mx.array, target: mx.array) -> tuple[mx.array, mx.array]:
    """Lay each row's weights end to end, and find the one that covers the point `target`.

    Return its column, and how far into it the point lies. A point past the end falls to the last
    weight that is not zero.
    """
    starts = mx.cumsum(weights, axis=1, inclusive=False)
    is_reached = (weights > 0) & (starts <= target)
    columns = mx.arange(weights.shape[1], dtype=mx.uint32)
    column = (is_reached * columns).max(axis=1, keepdims=True)
    return column, target - (is_reached * starts).max(axis=1, keepdims=True)


def to_keys(distances: mx.array) -> mx.array:
    """Turn distances below the largest logit, in temperatures, into keys for `radix_select`."""
    return (mx.minimum(distances, _MAX_DISTANCE) * _KEYS_PER_UNIT).astype(mx.uint32)


def weight_of(keys: mx.array) -> mx.array:
    """Return the probabilities that keys stand for, relative to that of the best token."""
    return mx.exp(keys / -_KEYS_PER_UNIT)


def radix_select(keys: mx.array, weights: mx.array, target: mx.array) -> tuple[mx.array, mx.array]:
    """Like `search` on weights in the order of their keys. Return a key in place of a column.

    Each digit takes one histogram. The weights are integers, so the order of a GPU's atomic
    additions cannot change the result.
    """
    num_rows, num_columns = keys.shape
    num_bins = 1 << _DIGIT_BITS
    first_bins = row_starts(num_rows, 2 * num_bins)
    # Keys that are ruled out go to spare bins: many, so that they do not contend for one.
    spare_bins = num_bins + mx.arange(num_columns, dtype=mx.uint32) % num_bins
    lowest_key = mx.zeros((num_rows, 1), mx.uint32)
    for shift in reversed(range(0, _NUM_DIGITS * _DIGIT_BITS, _DIGIT_BITS)):
        # Unsigned subtraction wraps, so the keys below `lowest_key` are ruled out too.
        bins = mx.minimum((keys - lowest_key) >> shift, spare_bins) + first_bins
        histogram = mx.zeros(num_rows * 2 * num_bins, mx.uint32).at[bins].add(weights)
        digit, target = search(histogram.reshape(num_rows, -1)[:, :num_bins], target)
        lowest_key = lowest_key + (digit << shift)
    return lowest_key, target
