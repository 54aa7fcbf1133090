"""Replay short forward passes, such as decode steps, without building their graph again.

The kernels reach all cached state through a table of addresses. So a pass is a function of only its
tokens, their positions, and each store's table.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cpu.block_pool import Call, Pass
from launcher.engine.backends.cpu.kernel import Tape, placeholder
from launcher.engine.model.backend import TappedForward
from launcher.engine.model.forward_batch import ForwardBatch

_MAX_TAPES = 24

log = logging.getLogger("launcher")


class _Recording(NamedTuple):
    """A tape. Its outputs are the logits, any hidden states, and then the inputs of `calls`."""

    tape: Tape
    has_hidden: bool
    calls: list[list[Call]]  # what each store saves to roll a pass back, with placeholder inputs


class Replayer:
    """Stands in for `forward`. It records a tape the first time that it meets a shape."""

    def __init__(self, forward: TappedForward) -> None:
        self._forward = forward
        self._recordings: dict[Hashable, _Recording] = {}  # least recently used first
        self._can_record = True

    def __call__(
        self, tokens: mx.array, batch: ForwardBatch, passes: Sequence[Pass]
    ) -> tuple[mx.array, mx.array | None]:
        if not (self._can_record and batch.packed):
            return self._forward(tokens, batch, passes)
        assert isinstance(batch.offset, mx.array)
        inputs = [tokens, batch.offset, *(store_pass.table for store_pass in passes)]
        key = tokens.shape, tokens.dtype, len(batch.query_lens), batch.verifies
        try:
            recording = self._recordings.pop(key, None) or self._record(inputs, batch, passes)
        except RuntimeError as error:
            log.warning("Warning: decode steps cannot be replayed, and are slower: %s", error)
            self._can_record = False
            return self._forward(tokens, batch, passes)
        self._recordings[key] = recording
        if len(self._recordings) > _MAX_TAPES:
            del self._recordings[next(iter(self._recordings))]

        outputs = iter(recording.tape(inputs))
        logits = next(outputs)
        hidden = next(outputs) if recording.has_hidden else None
        for store_pass, calls in zip(passes, recording.calls, strict=True):
            store_pass.calls.extend(
                Call(kernel, [None if array is None else next(outputs) for array in arrays])
                for kernel, arrays in calls
            )
        return logits, hidden

    def _record(
        self, inputs: Sequence[mx.array], batch: ForwardBatch, passes: Sequence[Pass]
    ) -> _Recording:
        """Build the graph on placeholders. Code that reads a value from one raises RuntimeError."""
        tokens, positions, *tables = placeholders = list(map(placeholder, inputs))
        passes = [
            Pass(store_pass.spans, table) for store_pass, table in zip(passes, tables, strict=True)
        ]
        logits, hidden = self._forward(tokens, replace(batch, positions=positions), passes)
        calls = [store_pass.calls for store_pass in passes]
        saved = [array for store_calls in calls for call in store_calls for array in call.inputs]
        outputs = [array for array in (logits, hidden, *saved) if array is not None]
        return _Recording(Tape(placeholders, outputs), hidden is not None, calls)
