"""Count the accepted draft tokens on the device, so that drafting need not wait for the host."""

from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.sampling import NO_TOKEN, Acceptance

_THREADS = 256
_ITEMS_PER_THREAD = 4
_ITEM_TYPES = {2: "unsigned short", 4: "unsigned"}  # by size

# A block of one thread takes a sequence.
_ACCEPT = Kernel(
    "rows",
    ["input_ids", "sampled_ids", "query_start_loc", "rows", "num_rejected", "tokens"],
    ["width"],
    1,
    f"""const int seq = blockIdx.x;
    const int first = ((int*)query_start_loc)[seq], last = ((int*)query_start_loc)[seq + 1] - 1;
    const unsigned* sampled = (unsigned*)sampled_ids;
    int row = first;
    while (row < last && ((unsigned*)input_ids)[row + 1] == sampled[row]) row++;
    ((int*)rows)[seq] = row;
    ((int*)num_rejected)[seq] = last - row;
    unsigned* last_token = (unsigned*)tokens + (seq + 1) * width - 1;
    for (int back = 0; back < width; back++)
      last_token[-back] = row - back >= first ? sampled[row - back] : {NO_TOKEN}u;""",
)


def accept(
    input_ids: mx.array, sampled: mx.array, query_start_loc: mx.array, width: int
) -> Acceptance:
    """Compare each sequence's draft tokens with the tokens sampled from the rows before them.

    `width` is the number of columns of the result's `tokens`.
    """
    num_seqs = len(query_start_loc) - 1
    rows, num_rejected, tokens = _ACCEPT(
        [input_ids.astype(mx.uint32), sampled.astype(mx.uint32), query_start_loc],
        [(num_seqs,), (num_seqs,), (num_seqs, width)],
        [mx.int32, mx.int32, mx.uint32],
        [width],
        (num_seqs, 1, 1),
    )
    return Acceptance(rows, num_rejected, tokens)


def take_rows(matrix: mx.array, rows: mx.array) -> mx.array:
    """Return `matrix[rows]`. MLX's gather takes 0.3 ms for a few rows of logits."""
    width = matrix.shape[1]
    grid = -(-width // (_THREADS * _ITEMS_PER_THREAD)), len(rows), 1
    kernel = _take_rows_kernel(matrix.dtype.size)
    return kernel([matrix, rows], [(len(rows), width)], [matrix.dtype], [width], grid)[0]


@cache
def _take_rows_kernel(item_bytes: int) -> Kernel:
    body = f"""using Item = {_ITEM_TYPES[item_bytes]};
    const Item* source = (Item*)matrix + size_t(((int*)rows)[blockIdx.y]) * width;
    Item* target = (Item*)out + size_t(blockIdx.y) * width;
    for (int i = 0; i < {_ITEMS_PER_THREAD}; i++) {{
      const int column = (blockIdx.x * {_ITEMS_PER_THREAD} + i) * {_THREADS} + threadIdx.x;
      if (column < width) target[column] = source[column];
    }}"""
    return Kernel("rows", ["matrix", "rows", "out"], ["width"], _THREADS, body)
