"""Holding answers to their grammars: which tokens a row may take next, as a mask on its logits."""

from collections.abc import Sequence
from concurrent.futures import wait

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import Upload
from launcher.engine.protocol.request import Failure
from launcher.engine.protocol.scheduler_output import MASK_LATE, Mask, ScheduledSeq

MASK_WAIT_SECONDS = 0.04  # the longest that a step's other sequences wait for its masks


def gather_masks(
    rows: Sequence[tuple[int, ScheduledSeq]], fed: Sequence[int], vocab_size: int
) -> tuple[list[Mask | None], dict[int, Failure]]:
    """Return a mask for each row of logits, and by key the sequences that got none, with why.

    `fed` has the step's input tokens if only the device had them, and is otherwise empty.
    """
    pending = {}
    num_masks = 0
    for key, work in rows:
        tokens = fed[num_masks : num_masks + work.length] or work.tokens
        choice = work.sampling_state
        if choice and choice.matcher and tokens[0] < vocab_size:  # or it has failed already
            future = choice.matcher.request_masks(choice.tokens, work.position, tokens)
            pending[key] = (choice.matcher, future, num_masks)
        num_masks += work.length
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
    """Only operations that every backend has precompiled. A row with no mask is left as it is."""
    rows, vocab = logits.shape
    packed = np.full((rows, -(-vocab // 16), 1), 0xFFFF, np.uint16)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row, :, 0] = np.frombuffer(mask, np.uint16, packed.shape[1])
    # CUDA keeps an array of 8 bytes or fewer on the host, so 8 bits would be read slowly.
    bits = upload(packed) & mx.left_shift(1, mx.arange(16, dtype=mx.uint16))
    return mx.where(bits.reshape(rows, -1)[:, :vocab], logits, -mx.inf)
