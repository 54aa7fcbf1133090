"""Verify draft tokens in a recurrent layer, so that its state can return to any of them.

The layer's projections run once over the whole batch. Each sequence's convolution and scan run on
MLX's and mlx-lm's own code, and their inputs are kept. After a rejection only the scan runs again,
from the old state and on the accepted tokens. It reads no weights. Where mlx-lm has no kernel for
gated delta, `delta_rule` takes the place of both runs.

If the recurrence is not known, as in Mamba-1, the module that holds it runs again instead. MLX then
evaluates only what the state depends on, which is little more than the input projections.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.portable import delta_rule
from launcher.engine.model.cache_specs import Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.mlx_lm_compat import ArraysCache
from launcher.engine.model.patches.ssm import RecurrentView, Scan, StockScan


@dataclass
class PendingTokens:
    """One sequence's tokens in one layer, which `commit` has yet to apply to its `cache`."""

    cache: ArraysCache  # the convolution's history and then the scan's state, before these tokens
    num_tokens: int
    num_draft_tokens: int  # the last of those tokens
    window: mx.array | None = None  # the history, followed by the convolution's inputs
    state_after: Callable[[int], mx.array] | None = None  # the scan's, given a number of tokens

    def commit(self, num_accepted: int | None = None) -> None:
        """Update the cache, lazily, with this many of the draft tokens. None means all."""
        assert self.window is not None
        num_rejected = 0 if num_accepted is None else self.num_draft_tokens - num_accepted
        num_kept = self.num_tokens - num_rejected
        self.cache[0] = self.window[:, num_kept : -num_rejected or None]
        if self.state_after:
            self.cache[1] = self.state_after(num_kept)


class PendingCalls:
    """Like `PendingTokens`, for a layer whose own code has already updated its `cache`."""

    def __init__(self, cache: ArraysCache, num_tokens: int, num_draft_tokens: int) -> None:
        self.cache = cache
        self.num_draft_tokens = num_draft_tokens
        self.repeats: list[Callable[[int], Any]] = []  # each takes a number of tokens
        self._num_sure_tokens = num_tokens - num_draft_tokens
        self._old_state = list(map(copy.copy, cache.cache))  # the layer may assign into an array

    def commit(self, num_accepted: int | None = None) -> None:
        """Update the cache, lazily, with this many of the draft tokens. None means all."""
        if num_accepted is not None and num_accepted < self.num_draft_tokens:
            self.cache.cache = self._old_state
            for repeat in self.repeats:
                repeat(self._num_sure_tokens + num_accepted)


@dataclass(eq=False)
class VerifyingView(RecurrentView):
    """A recurrent layer's cache in a pass with draft tokens. It fills in `seqs`."""

    layout: ForwardBatch
    recurrence: Recurrence
    seqs: list[PendingTokens]

    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        taps, channels = self.recurrence.taps, self.recurrence.channels
        outputs = []
        for seq_index, seq in enumerate(self.seqs):
            history = seq.cache[0]
            if history is None:
                history = mx.zeros((1, taps - 1, channels), x.dtype)
            seq.window = mx.concatenate([history, self._tokens_of(seq_index, x)], axis=1)
            outputs.append(mx.conv1d(seq.window, convolution.weight, groups=channels))
        output = mx.concatenate(outputs, axis=1).reshape(x.shape)
        return output + convolution.bias if "bias" in convolution else output

    def scan(self, scan: Scan) -> mx.array:
        assert scan.stock
        outputs = []
        for seq_index, seq in enumerate(self.seqs):
            if seq.cache[1] is None:
                seq.cache[1] = mx.zeros((1, *self.recurrence.matrices), mx.float32)
            own_scan = scan.stock.of(partial(self._tokens_of, seq_index))
            output, seq.state_after = _run(own_scan, seq.num_tokens, seq.cache[1])
            outputs.append(output)
        return mx.concatenate(outputs, axis=1).reshape(scan.v.shape)

    def _tokens_of(self, seq_index: int, array: mx.array) -> mx.array:
        """Return one sequence's part of a per-token array, as `[1, tokens, ...]`."""
        if not self.layout.packed:
            return array
        start, stop = self.layout.query_start_loc[seq_index : seq_index + 2]
        return array[start:stop].swapaxes(0, 1)


def _run(
    scan: StockScan, num_tokens: int, state: mx.array
) -> tuple[mx.array, Callable[[int], mx.array]]:
    """Return one sequence's outputs, and a function for its state after some of its tokens."""
    if scan.loops and num_tokens >= delta_rule.MIN_TOKENS:
        output, updates = delta_rule.solve(scan.terms, state)
        return output, updates.state_after
    output, last_state = scan.run(state)

    def state_after(num_kept: int) -> mx.array:
        if num_kept == num_tokens:
            return last_state
        return scan.of(lambda term: term[:, :num_kept]).run(state)[1]

    return output, state_after
