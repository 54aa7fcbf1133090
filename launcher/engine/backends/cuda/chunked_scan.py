"""Launching the scan of chunked_scan.cuh, which takes a prompt's tokens 16 at a time."""

import math
from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.cache_specs import Recurrence
from launcher.engine.model.forward_batch import ForwardBatch

_CHUNK_TOKENS = 16
_CHUNK_BYTES = 1088  # of the kernel's `Chunk`
_MIN_TOKENS = 9  # more than a usual draft has, and fewer than the comparison at start-up reads
_WARP_ROWS = 16  # of the state
_MAX_WARPS = 4
_STAGES = 4
_HEADERS = "rows chunked_scan"


def suits(recurrence: Recurrence, layout: ForwardBatch) -> bool:
    """Tell whether a pass should be scanned in chunks. The state could overflow float16."""
    _, rows, _ = recurrence.matrices
    is_long = max(layout.query_lens) >= _MIN_TOKENS
    return is_long and recurrence.dtype == mx.bfloat16 and rows % _WARP_ROWS == 0


def scan(
    recurrence: Recurrence,
    layout: ForwardBatch,
    inputs: Sequence[mx.array],
    delta: bool,
    layer: int,
) -> mx.array:
    """Return each token's output, and update the state in its slot.

    `inputs` are q, k, v, the decays, the gains and the table of rows.
    """
    q, k, v, decay, gain, table = inputs
    heads, rows, _ = recurrence.matrices
    key_heads = k.shape[-2]
    sequences = len(layout.query_lens)
    tokens = v.size // (heads * rows)
    (chunks,) = _prepare_kernel(recurrence, delta, key_heads)(
        [q, k, decay, gain, table],
        [(tokens // _CHUNK_TOKENS + sequences, heads, _CHUNK_BYTES)],
        [mx.uint8],
        [],
        (
            math.ceil(max(layout.query_lens) / _CHUNK_TOKENS),
            math.ceil(heads / _MAX_WARPS),
            sequences,
        ),
    )
    warps = math.gcd(rows // _WARP_ROWS, _MAX_WARPS)
    kernel = _scan_kernel(recurrence, delta, key_heads, warps)
    blocks = heads * rows // (_WARP_ROWS * warps), 1, sequences
    return kernel([q, k, v, chunks, table], [v.shape], [v.dtype], [layer], blocks)[0]


@cache
def _prepare_kernel(recurrence: Recurrence, delta: bool, key_heads: int) -> Kernel:
    heads, _, columns = recurrence.matrices
    body = f"""static_assert(sizeof(Chunk) == {_CHUNK_BYTES}, "the host allots the chunks");
        prepare_chunks<{int(delta)}, {key_heads}, {heads}, {columns}, {_MAX_WARPS}>(
          (uint4*)q, (uint4*)k, (float*)decay, (float*)gain, (Chunk*)chunks, (Row*)table);"""
    arrays = ["q", "k", "decay", "gain", "table", "chunks"]
    return Kernel(_HEADERS, arrays, [], 32 * _MAX_WARPS, body)


@cache
def _scan_kernel(recurrence: Recurrence, delta: bool, key_heads: int, warps: int) -> Kernel:
    heads, rows, columns = recurrence.matrices
    token_bytes = 2 * (2 * columns + 16) + 2 * _WARP_ROWS * warps + 16  # q, k and v, padded
    shared_bytes = _STAGES * (_CHUNK_TOKENS * token_bytes + _CHUNK_BYTES)
    body = f"""scan_chunks<{int(delta)}, {key_heads}, {heads}, {columns}, {rows}, {warps},
        {_STAGES}, {shared_bytes}>((uint4*)q, (uint4*)k, (uint4*)v, (Chunk*)chunks, (pair*)out,
        (Row*)table, layer * {recurrence.bytes}ll);"""
    arrays = ["q", "k", "v", "chunks", "table", "out"]
    return Kernel(_HEADERS, arrays, ["layer"], 32 * warps, body, shared_bytes)
