"""Gather values with one pair of dtypes: on CUDA, each pair takes seconds to compile."""

import mlx.core as mx


def gather_rows(values: mx.array, rows: mx.array) -> mx.array:
    """Return `values[rows]` in float32, which holds any token id exactly.

    Indexing by one integer is a gather too: take a slice instead.
    """
    return values.astype(mx.float32)[rows.astype(mx.uint32)]


def take_along_rows(values: mx.array, columns: mx.array) -> mx.array:
    """Return `values[row, columns[row]]` for each row, using the kernel of `gather_rows`."""
    num_rows, num_columns = values.shape[:2]
    if num_rows > 1:
        columns = columns.astype(mx.uint32) + row_starts(num_rows, num_columns)
    return gather_rows(values.flatten(0, 1), columns)


def row_starts(num_rows: int, num_columns: int) -> mx.array:
    """Return a column with the index of each row's first element in the flattened array."""
    return mx.arange(0, num_rows * num_columns, num_columns, dtype=mx.uint32)[:, None]
