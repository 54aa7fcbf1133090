"""The `Sampler` on the kernel in sampler.h: one call for a whole batch."""

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cpu.kernel import FLOAT_TYPES, kernel_for
from launcher.engine.model.sampling import SamplerOutput, SamplingMetadata, Upload
from launcher.engine.sample.sampler import sample_argmax

_PADDING = 64  # the kernel takes four of the widest vectors at once


def sample(logits: mx.array, metadata: SamplingMetadata, upload: Upload) -> SamplerOutput:
    """Build the graph that samples one token from each row of `logits`."""
    if metadata.all_greedy:
        return sample_argmax(logits[:, : metadata.vocab_size])
    num_rows, logits_width = logits.shape
    vocab_size = min(metadata.vocab_size, logits_width)
    padded_size = -(-vocab_size // _PADDING) * _PADDING
    biases, masks, input_ids = metadata.biases, metadata.masks, metadata.input_ids
    count_starts = counts = None
    if metadata.counts:
        row_lengths, token_ids, occurrences = metadata.counts
        count_starts = upload(np.cumsum([0, *row_lengths], dtype=np.uint32))
        pairs = np.column_stack([token_ids, occurrences]).ravel()
        counts = upload(np.append(pairs, 0).astype(np.uint32))  # an empty array would be null
    max_logprobs = metadata.max_logprobs
    num_alternatives = -1 if max_logprobs is None else min(max_logprobs, vocab_size)
    scalars = (
        *(FLOAT_TYPES[logits.dtype], num_rows, logits_width, vocab_size, padded_size),
        0 if biases is None else biases.shape[-1],
        0 if masks is None else masks.nbytes // num_rows // 4,
        num_alternatives,
    )
    token_output = (num_rows,), mx.uint32
    logprobs_output = (num_rows, 1 + 2 * max(num_alternatives, 0)), mx.float32
    outputs = token_output, token_output, logprobs_output
    kernel = kernel_for("sample", scalars, outputs, 2 * 4 * num_rows * padded_size)
    tokens, host_tokens, logprobs = kernel(
        logits,
        upload(metadata.table.astype(np.float32)),
        None if biases is None else biases.astype(mx.float32),
        count_starts,
        counts,
        None if input_ids is None else input_ids.astype(mx.uint32),
        None if masks is None else upload(masks),
    )
    reported = None if max_logprobs is None else logprobs
    return SamplerOutput(tokens, host_tokens, reported, metadata.num_logprobs)
