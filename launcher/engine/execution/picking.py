"""Picking numbers out of arrays with one kind of gather.

On CUDA, each pair of a value's and an index's type takes seconds to compile at a first start.
Indexing by one integer is a gather too, so take a slice there.
"""

import mlx.core as mx


def pick(values: mx.array, rows: mx.array) -> mx.array:
    """`values[rows]` in float32, which holds any token's id exactly."""
    return values.astype(mx.float32)[rows.astype(mx.uint32)]


def pick_in_rows(values: mx.array, columns: mx.array) -> mx.array:
    starts = mx.arange(0, values.size, values.shape[1], dtype=mx.uint32)
    return pick(values.flatten(), starts[:, None] + columns.astype(mx.uint32))
