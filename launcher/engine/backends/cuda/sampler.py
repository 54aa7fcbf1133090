"""The `Sampler` on CUDA: one upload and two kernels for a batch, whatever its options.

Nothing waits for the device, so the next step can be submitted on tokens that are still being
sampled. The only large temporary is one float32 copy of the logits.
"""

from functools import cache

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.sampling import SamplerOutput, SamplingMetadata, TokenCounts, Upload

# These follow sampler.cuh.
_TILE = 256
_TILES_PER_SPAN = 8
_SUMMARY_FLOATS = 3
_HISTOGRAM_BYTES = 4 * (1024 + 2)

_ARGMAX_PART = 512  # the tokens that one warp of `argmax_part` takes
_MIN_UPLOAD_WORDS = 256


def sample(logits: mx.array, metadata: SamplingMetadata, upload: Upload) -> SamplerOutput:
    """Build the graph that samples one token from each row of `logits`. Nothing is evaluated."""
    num_rows, row_stride = logits.shape
    vocab_size = metadata.vocab_size
    if metadata.all_greedy:
        return _argmax(logits, min(vocab_size, row_stride))
    num_tiles = -(-vocab_size // _TILE)
    words, offsets, uniforms_at = _pack(metadata)
    table = upload(words)
    # The kernel reads these two only for the rows that have them, so any array will do otherwise.
    input_ids = table if metadata.input_ids is None else metadata.input_ids.astype(mx.uint32)
    biases = table if metadata.biases is None else metadata.biases
    processed, summaries = process_kernel(vocab_size, logits.dtype)(
        [logits, table, input_ids, biases],
        [(num_rows, num_tiles * _TILE), (num_rows, num_tiles, _SUMMARY_FLOATS)],
        [mx.float32, mx.float32],
        [row_stride, 1 if input_ids.ndim == 1 else input_ids.shape[1], *offsets],
        (-(-num_tiles // _TILES_PER_SPAN), num_rows, 1),
    )
    max_logprobs = metadata.max_logprobs
    uniforms = metadata.uniforms
    num_uniforms = uniforms.candidates.shape[1] if uniforms else 0
    uniforms_at += uniforms.offset if uniforms else 0
    tokens, host_tokens, logprobs = sample_kernel(vocab_size)(
        [table, processed, summaries, uniforms.indices if uniforms else table],
        [(num_rows,), (num_rows,), (num_rows, 1 + 2 * (max_logprobs or 0))],
        [mx.uint32, mx.uint32, mx.float32],
        [-1 if max_logprobs is None else max_logprobs, uniforms_at, num_uniforms],
        (num_rows, 1, 1),
    )
    if max_logprobs is None:
        return SamplerOutput(tokens, host_tokens)
    return SamplerOutput(tokens, host_tokens, logprobs, metadata.num_logprobs)


def _argmax(logits: mx.array, vocab_size: int) -> SamplerOutput:
    num_rows, row_stride = logits.shape
    num_parts = -(-vocab_size // _ARGMAX_PART)
    part_kernel, row_kernel = argmax_kernels(vocab_size, logits.dtype)
    parts = part_kernel(
        [logits], [(num_rows, num_parts, 2)], [mx.uint32], [row_stride], (num_parts, num_rows, 1)
    )
    tokens, host_tokens = row_kernel(
        parts, [(num_rows,)] * 2, [mx.uint32] * 2, [], (num_rows, 1, 1)
    )
    return SamplerOutput(tokens, host_tokens)


def _pack(metadata: SamplingMetadata) -> tuple[np.ndarray, list[int], int]:
    """Join the host's arrays as 32-bit words, starting with each row's `RowParams`.

    Also return where the token ids, their occurrences and the masks begin; 0 means no masks. Last
    comes the place of the candidates in `uniforms`.
    """
    num_rows, num_params = metadata.table.shape
    empty = np.empty(0, np.uint32)
    counts = metadata.counts or TokenCounts(np.zeros(num_rows, int), empty, empty)
    masks = empty if metadata.masks is None else metadata.masks.ravel()
    ids_at = num_rows * (num_params + 2)
    occurrences_at = ids_at + len(counts.token_ids)
    masks_at = occurrences_at + len(counts.token_ids)
    uniforms_at = masks_at + len(masks)
    uniforms = metadata.uniforms.candidates.view(np.uint32).ravel() if metadata.uniforms else empty
    end = uniforms_at + len(uniforms)
    # The counts grow with every step. Rounding up lets MLX reuse the buffer.
    words = np.zeros(end + -end % _MIN_UPLOAD_WORDS, np.uint32)
    rows = words[:ids_at].reshape(num_rows, -1)
    rows[:, :num_params] = metadata.table.view(np.uint32)
    rows[:, -2] = counts.row_lengths.cumsum() - counts.row_lengths
    rows[:, -1] = counts.row_lengths
    words[ids_at:occurrences_at] = counts.token_ids
    words[occurrences_at:masks_at] = counts.occurrences
    words[masks_at:uniforms_at] = masks
    words[uniforms_at:end] = uniforms
    return words, [ids_at, occurrences_at, masks_at if len(masks) else 0], uniforms_at


def _declare_load(dtype: mx.Dtype) -> str:
    """Return the C++ that declares `load`, which reads a logit of the block's row as a float."""
    index = "size_t(blockIdx.y) * row_stride + token"
    logit = f"((const float*)logits)[{index}]"
    if dtype != mx.float32:
        logit = f"to_float<{is_bf16(dtype)}>(((const half_bits*)logits)[{index}])"
    return f"auto load = [&](int token) {{ return {logit}; }};"


@cache
def argmax_kernels(vocab_size: int, dtype: mx.Dtype) -> tuple[Kernel, Kernel]:
    """Return the kernels that find the most likely token of each part of a row, and of the row."""
    part_body = f"""{_declare_load(dtype)}
        argmax_part<{vocab_size}, {_ARGMAX_PART}>(load, (Best*)parts);"""
    row_body = f"""argmax_row<{-(-vocab_size // _ARGMAX_PART)}>(
        (const Best*)parts, (unsigned*)tokens, (unsigned*)host_tokens);"""
    return (
        Kernel("sampler", ["logits", "parts"], ["row_stride"], 32, part_body),
        Kernel("sampler", ["parts", "tokens", "host_tokens"], [], 32, row_body),
    )


@cache
def process_kernel(vocab_size: int, dtype: mx.Dtype) -> Kernel:
    """Return the kernel that applies biases, penalties and masks to logits of this dtype."""
    body = f"""{_declare_load(dtype)}
        const unsigned* words = (const unsigned*)table;
        const unsigned* last_input = (const unsigned*)input_ids + (blockIdx.y + 1) * num_inputs - 1;
        process_logits<{vocab_size}>(
            load, (const RowParams*)table, words + ids_at,
            words + occurrences_at, last_input, (const float*)biases,
            masks_at ? words + masks_at : nullptr, (float*)processed, (TileSummary*)summaries);"""
    arrays = ["logits", "table", "input_ids", "biases", "processed", "summaries"]
    scalars = ["row_stride", "num_inputs", "ids_at", "occurrences_at", "masks_at"]
    return Kernel("sampler", arrays, scalars, 32 * _TILES_PER_SPAN, body)


@cache
def sample_kernel(vocab_size: int) -> Kernel:
    """Return the kernel that filters and samples processed logits, with a block for each row."""
    body = f"""
        RowParams params = ((const RowParams*)table)[blockIdx.x];
        const float* candidates = (const float*)table + uniforms_at + blockIdx.x * num_uniforms;
        if (num_uniforms) params.uniform = candidates[((const int*)choices)[blockIdx.x]];
        sample_row<{vocab_size}>(
            params, (const float*)processed, (const TileSummary*)summaries,
            (unsigned*)tokens, (unsigned*)host_tokens, (float*)logprobs, num_alternatives);"""
    arrays = ["table", "processed", "summaries", "choices", "tokens", "host_tokens", "logprobs"]
    scalars = ["num_alternatives", "uniforms_at", "num_uniforms"]
    num_warps = min(max(vocab_size // (16 * _TILE), 2), 32)
    return Kernel("sampler", arrays, scalars, 32 * num_warps, body, _HISTOGRAM_BYTES)
