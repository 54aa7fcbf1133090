"""Constrain sampling to a grammar, with a mask of the tokens that it allows."""

from collections.abc import Sequence
from concurrent.futures import wait

import numpy as np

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


def pack_masks(masks: Sequence[Mask | None], vocab_size: int) -> np.ndarray:
    """Stack the masks as rows of 32-bit words. A row with no mask allows every token."""
    packed = np.full((len(masks), -(-vocab_size // 32)), 0xFFFFFFFF, np.uint32)
    for row, mask in zip(packed, masks, strict=True):
        if mask is not None:
            row[:] = np.frombuffer(mask, np.uint32, len(row))
    return packed
