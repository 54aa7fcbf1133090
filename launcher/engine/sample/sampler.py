"""The `Sampler` on MLX's own operations, for every device. It is also the kernels' reference.

The parameters enter the graph as arrays, not as constants, so no value makes MLX compile a new
kernel. The number of operations does not grow with the number of rows.
"""

from functools import partial

import mlx.core as mx
import numpy as np

from launcher.engine.model.sampling import (
    NO_TOKEN,
    RowParams,
    SamplerOutput,
    SamplingMetadata,
    TokenCounts,
    Upload,
)
from launcher.engine.sample.gather import gather_rows, take_along_rows
from launcher.engine.sample.selection import (
    TILE,
    radix_select,
    search,
    to_keys,
    to_tiles,
    top_tokens,
    weight_of,
)

_MAX_SORTED_TOP_K = 128  # a larger top-k, or top-p alone, takes a radix select
_TOTAL_MASS = 2.0**31  # the integer that stands for a probability of 1 in a radix select

_fused = partial(mx.compile, shapeless=True)


def sample_argmax(logits: mx.array) -> SamplerOutput:
    """Sample a batch in which every row is plain greedy decoding."""
    tokens = mx.argmax(logits, axis=-1)
    return SamplerOutput(tokens, _mark_failed(tokens, logits.max(axis=-1)))


def sample(logits: mx.array, metadata: SamplingMetadata, upload: Upload) -> SamplerOutput:
    """Build the graph that samples one token from each row of `logits`. Nothing is evaluated."""
    if metadata.all_greedy:
        return sample_argmax(logits[:, : metadata.vocab_size])
    host_params = metadata.params
    params = RowParams(*mx.split(upload(metadata.table), len(host_params), axis=1))
    if metadata.uniforms:
        candidates, indices, offset = metadata.uniforms
        uniform = take_along_rows(upload(candidates)[:, offset:], indices[:, None])
        params = params._replace(uniform=uniform)
    tiles = to_tiles(_process_logits(logits, metadata, params, upload))
    logits = tiles.flatten(1)
    tile_maxima = tiles.max(axis=-1)
    max_logit = tile_maxima.max(axis=-1, keepdims=True)

    is_random = host_params.temperature > 0
    is_sorted = (host_params.top_k > 0) & (host_params.top_k <= _MAX_SORTED_TOP_K)
    max_top_k = int(host_params.top_k.max(where=is_sorted, initial=0))
    num_alternatives = metadata.max_logprobs or 0
    top_ids, top_logits = top_tokens(tiles, tile_maxima, max(max_top_k, num_alternatives, 1))

    if is_random.any():
        # All three filters come down to the lowest logit that a token may have.
        min_logit = max_logit + params.temperature * params.log_min_p
        if max_top_k:
            min_logit = mx.maximum(min_logit, _sorted_cutoff(top_logits, max_logit, params))
        if (~is_sorted & ((host_params.top_k > 0) | (host_params.top_p < 1))).any():
            has_top_k = bool((host_params.top_k > _MAX_SORTED_TOP_K).any())
            min_logit = mx.maximum(min_logit, _radix_cutoff(logits, max_logit, params, has_top_k))
        weights = _kept_weights(logits, max_logit, min_logit, params.temperature)
        tokens = _draw(weights.reshape(tiles.shape), params.uniform)
        if not is_random.all():
            tokens = mx.where(params.temperature > 0, tokens, mx.argmax(logits, -1, keepdims=True))
    else:
        tokens = mx.argmax(logits, axis=-1, keepdims=True)

    logprobs = None
    if metadata.max_logprobs is not None:
        log_total = mx.logsumexp(logits, axis=-1, keepdims=True)
        columns = [
            take_along_rows(logits, tokens) - log_total,
            top_ids[:, :num_alternatives],
            top_logits[:, :num_alternatives] - log_total,
        ]
        logprobs = mx.concatenate(columns, axis=1)
    tokens = tokens.flatten()
    host_tokens = _mark_failed(tokens, max_logit.flatten())
    return SamplerOutput(tokens, host_tokens, logprobs, metadata.num_logprobs)


def _mark_failed(tokens: mx.array, max_logits: mx.array) -> mx.array:
    """Replace the token of each row with a NaN or infinite maximum, which propagates any NaN."""
    return mx.where(abs(max_logits) < mx.inf, tokens, NO_TOKEN)


def _process_logits(
    logits: mx.array, metadata: SamplingMetadata, params: RowParams[mx.array], upload: Upload
) -> mx.array:
    """Apply the biases, the penalties and the masks, and return logits in float32."""
    logits = logits[:, : metadata.vocab_size].astype(mx.float32)
    if metadata.biases is not None:
        logits = logits + gather_rows(metadata.biases, params.bias_row.flatten())
    if metadata.counts:
        logits = _penalized(
            logits,
            _occurrences(metadata, metadata.counts, upload),
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
    if metadata.masks is not None:
        # CUDA keeps an array of 8 bytes or fewer on the host, so masks are unpacked in words of
        # 16 bits: the 8 shifts of a byte would be read slowly.
        words = upload(metadata.masks.view(np.uint16))[:, :, None]
        bits = words & mx.left_shift(1, mx.arange(16, dtype=mx.uint16))
        logits = mx.where(bits.flatten(1)[:, : metadata.vocab_size], logits, -mx.inf)
    return logits


def _occurrences(metadata: SamplingMetadata, counts: TokenCounts, upload: Upload) -> mx.array:
    """Scatter `counts` and each row's pending input tokens into an array of the logits' shape."""
    vocab_size = metadata.vocab_size
    num_rows = len(metadata.table)
    rows = np.arange(num_rows)
    places = np.repeat(rows * vocab_size, counts.row_lengths) + counts.token_ids
    occurrences = mx.zeros(num_rows * vocab_size, mx.uint32)
    if len(places):
        entries = upload(np.stack([places, counts.occurrences]).astype(np.uint32))
        occurrences = occurrences.at[entries[:1]].add(entries[1:])
    if metadata.input_ids is not None:
        input_ids = metadata.input_ids.flatten()
        last_inputs = (rows + 1) * (len(input_ids) // num_rows) - 1
        steps_back = last_inputs[:, None] - np.arange(len(input_ids))
        is_pending = (steps_back >= 0) & (steps_back < metadata.params.num_pending[:, None])
        counting_rows, input_rows = np.nonzero(is_pending)
        pairs = upload(np.stack([counting_rows * vocab_size, input_rows]).astype(np.uint32))
        token_ids = gather_rows(input_ids, pairs[1:])
        amounts = 2 * (token_ids < vocab_size).astype(mx.uint32)
        token_ids = mx.minimum(token_ids, vocab_size - 1).astype(mx.uint32)
        occurrences = occurrences.at[pairs[:1] + token_ids].add(amounts)
    return occurrences.reshape(num_rows, vocab_size)


@_fused
def _penalized(
    logits: mx.array,
    occurrences: mx.array,
    repetition_penalty: mx.array,
    frequency_penalty: mx.array,
    presence_penalty: mx.array,
) -> mx.array:
    factor = mx.where(logits < 0, repetition_penalty, 1 / repetition_penalty)
    penalty = frequency_penalty * (occurrences // 2) + presence_penalty
    return mx.where(occurrences > 0, factor, 1) * logits - mx.where(occurrences > 1, penalty, 0)


@_fused
def _kept_weights(
    logits: mx.array, max_logit: mx.array, min_logit: mx.array, temperature: mx.array
) -> mx.array:
    """Return the unnormalized probabilities, with zero for the tokens below `min_logit`."""
    return mx.where(logits >= min_logit, mx.exp((logits - max_logit) / temperature), 0)


def _sorted_cutoff(
    top_logits: mx.array, max_logit: mx.array, params: RowParams[mx.array]
) -> mx.array:
    """Return the lowest logit that top-k and top-p keep, or -inf for a row without a small k."""
    in_top_k = mx.arange(top_logits.shape[1], dtype=mx.float32) < params.top_k
    weights = in_top_k * mx.exp((top_logits - max_logit) / params.temperature)
    last_kept, _ = search(weights, params.top_p * weights.sum(axis=1, keepdims=True))
    return mx.where(_is_sorted(params), take_along_rows(top_logits, last_kept), -mx.inf)


def _radix_cutoff(
    logits: mx.array, max_logit: mx.array, params: RowParams[mx.array], has_top_k: bool
) -> mx.array:
    """Return the lowest logit that top-k and top-p keep, or -inf for a row with a small k."""
    keys = to_keys((max_logit - logits) / params.temperature)
    weights = weight_of(keys)
    max_key = mx.array(NO_TOKEN, mx.uint32)
    if has_top_k:
        last_rank = mx.where(params.top_k > 0, params.top_k, logits.shape[1]).astype(mx.uint32) - 1
        max_key, rank_among_ties = radix_select(keys, mx.array(1, mx.uint32), last_rank)
        # Top-p falls to `max_key` if the better tokens do not reach it.
        weights = mx.where(keys < max_key, weights, 0)
        ties_weight = (rank_among_ties + 1) * weight_of(max_key)
        total = weights.sum(axis=1, keepdims=True) + ties_weight
    else:
        total = weights.sum(axis=1, keepdims=True)
    masses = (weights * (_TOTAL_MASS / total) + 0.5).astype(mx.uint32)
    target = (params.top_p * _TOTAL_MASS).astype(mx.uint32)
    nucleus_key, _ = radix_select(keys, masses, target)
    is_reached = (params.top_p < 1) & (target < masses.sum(axis=1, keepdims=True))
    max_key = mx.where(is_reached, nucleus_key, max_key)
    min_logit = mx.where(keys <= max_key, logits, mx.inf).min(axis=1, keepdims=True)
    return mx.where(_is_sorted(params), -mx.inf, min_logit)


def _is_sorted(params: RowParams[mx.array]) -> mx.array:
    return (params.top_k > 0) & (params.top_k <= _MAX_SORTED_TOP_K)


def _draw(weights: mx.array, uniform: mx.array) -> mx.array:
    """Invert each row's cumulative distribution: find the tile, and then the token in it."""
    tile_weights = weights.sum(axis=-1)
    tile, remainder = search(tile_weights, uniform * tile_weights.sum(axis=1, keepdims=True))
    column, _ = search(take_along_rows(weights, tile).flatten(1), remainder)
    return tile * TILE + column
