"""Constrain sampling to a grammar, by masking the logits of the tokens that it forbids."""

from collections.abc import Sequence
from concurrent.futures import wait

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import Upload
from launcher.engine.protocol.request import Failure
from launcher.engine.protocol.scheduler_output import MASK_LATE, Mask, ScheduledSeq

MASK_WAIT_SECONDS = 0.04  # the longest that a step's other sequences wait for its masks


def gather_masks(
    decoding: Sequence[tuple[int, ScheduledSeq]], input_ids: Sequence[int], vocab_size: int
) -> tuple[list[Mask | None], dict[int, Failure]]:
    """Return a mask for each row of logits, and the failures of the sequences that got no mask.

    `decoding` pairs each sequence with its key, and the failures are by key. `input_ids` has the
    step's input tokens if only the device had them, and is otherwise empty.
    """
    pending = {}
    num_masks = 0
    for key, scheduled in decoding:
        tokens = input_ids[num_masks : num_masks + scheduled.length] or scheduled.tokens
        state = scheduled.sampling_state
        # An id outside the vocabulary means that the sequence failed in the previous step.
        if state and state.matcher and tokens[0] < vocab_size:
            future = state.matcher.request_masks(state.tokens, scheduled.position, tokens)
            pending[key] = (state.matcher, future, num_masks)
        num_masks += scheduled.length
    wait([future for _, future, _ in pending.values()], MASK_WAIT_SECONDS)

    masks: list[Mask | None] = [None] * num_masks
    failures = {}
    for key, (matcher, future, start) in pending.items():
        result = future.result() if future.done() else MASK_LATE
        if result is MASK_LATE:
            matcher.mark_late()
        if isinstance(result, Failure):
            failures[key] = result
        else:
            masks[start : start + len(result)] = result
    return masks, failures


def mask_logits(logits: mx.array, masks: Sequence[Mask | None], upload: Upload) -> mx.array:
    """Set the logits of forbidden tokens to -inf. A row with no mask is left as it is.

    This uses only operations that every backend has precompiled.
    """
    num_rows, vocab_size = logits.shape
    packed = np.full((num_rows, -(-vocab_size // 16), 1), 0xFFFF, np.uint16)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row, :, 0] = np.frombuffer(mask, np.uint16, packed.shape[1])
    # CUDA keeps an array of 8 bytes or fewer on the host, so masks are unpacked in words of
    # 16 bits: the 8 shifts of a byte would be read slowly.
    bits = upload(packed) & mx.left_shift(1, mx.arange(16, dtype=mx.uint16))
    return mx.where(bits.reshape(num_rows, -1)[:, :vocab_size], logits, -mx.inf)
