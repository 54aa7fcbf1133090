"""Launch the prefill scan of chunked_scan.cuh, which takes 16 tokens at a time on tensor cores."""

import math
from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.model.cache_specs import Recurrence
from launcher.engine.model.forward_batch import ForwardBatch

_CHUNK_TOKENS = 16
_CHUNK_BYTES = 1088  # sizeof(Chunk) in chunked_scan.cuh
_MIN_TOKENS = 9  # fewer than the start-up kernel check prefills
_WARP_ROWS = 16  # rows of the state matrix that one warp holds
_MAX_WARPS = 4
_STAGES = 4
_HEADERS = "rows chunked_scan"


def should_use(recurrence: Recurrence, forward_batch: ForwardBatch) -> bool:
    """Return whether a pass should be scanned in chunks.

    The kernel rounds the state to 16 bits for its matmuls. Only bfloat16 qualifies, because the
    state could overflow float16. It cannot stop before draft tokens either.
    """
    _, value_size, _ = recurrence.matrices
    is_long = max(forward_batch.query_lens) >= _MIN_TOKENS and not forward_batch.verifies
    return is_long and recurrence.dtype == mx.bfloat16 and value_size % _WARP_ROWS == 0


def scan(
    recurrence: Recurrence,
    forward_batch: ForwardBatch,
    inputs: Sequence[mx.array],
    delta: bool,
    layer_index: int,
) -> mx.array:
    """Return each token's output, and update each sequence's state in its slot.

    `inputs` are q, k, v, the decays, the gains and the per-sequence metadata of rows.cuh.
    """
    q, k, v, decay, gain, table = inputs
    num_heads, value_size, _ = recurrence.matrices
    num_key_heads = k.shape[-2]
    num_seqs = len(forward_batch.query_lens)
    num_tokens = v.size // (num_heads * value_size)
    (chunks,) = _prepare_kernel(recurrence, delta, num_key_heads)(
        [q, k, decay, gain, table],
        [(num_tokens // _CHUNK_TOKENS + num_seqs, num_heads, _CHUNK_BYTES)],
        [mx.uint8],
        [],
        (
            math.ceil(max(forward_batch.query_lens) / _CHUNK_TOKENS),
            math.ceil(num_heads / _MAX_WARPS),
            num_seqs,
        ),
    )
    num_warps = math.gcd(value_size // _WARP_ROWS, _MAX_WARPS)
    kernel = _scan_kernel(recurrence, delta, num_key_heads, num_warps)
    grid = num_heads * value_size // (_WARP_ROWS * num_warps), 1, num_seqs
    return kernel([q, k, v, chunks, table], [v.shape], [v.dtype], [layer_index], grid)[0]


@cache
def _prepare_kernel(recurrence: Recurrence, delta: bool, num_key_heads: int) -> Kernel:
    """Instantiate the kernel that computes every chunk's matrices in parallel."""
    num_heads, _, key_size = recurrence.matrices
    body = f"""static_assert(sizeof(Chunk) == {_CHUNK_BYTES}, "the host allots the chunks");
        prepare_chunks<{int(delta)}, {num_key_heads}, {num_heads}, {key_size}, {_MAX_WARPS}>(
          (uint4*)q, (uint4*)k, (float*)decay, (float*)gain, (Chunk*)chunks, (Row*)table);"""
    arrays = ["q", "k", "decay", "gain", "table", "chunks"]
    return Kernel(_HEADERS, arrays, [], 32 * _MAX_WARPS, body)


@cache
def _scan_kernel(recurrence: Recurrence, delta: bool, num_key_heads: int, num_warps: int) -> Kernel:
    """Instantiate the kernel that carries the state through the chunks in order."""
    num_heads, value_size, key_size = recurrence.matrices
    token_bytes = 2 * (2 * key_size + 16) + 2 * _WARP_ROWS * num_warps + 16  # q, k and v, padded
    shared_bytes = _STAGES * (_CHUNK_TOKENS * token_bytes + _CHUNK_BYTES)
    body = f"""scan_chunks<{int(delta)}, {num_key_heads}, {num_heads}, {key_size}, {value_size},
        {num_warps}, {_STAGES}, {shared_bytes}>((uint4*)q, (uint4*)k, (uint4*)v, (Chunk*)chunks,
        (pair*)out, (Row*)table, layer * {recurrence.bytes}ll);"""
    arrays = ["q", "k", "v", "chunks", "table", "out"]
    return Kernel(_HEADERS, arrays, ["layer"], 32 * num_warps, body, shared_bytes)
