"""Forward passes of one model over the states of many sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.backends.cuda.paged import PagedKV
from launcher.engine.backends.cuda.replay import Step
from launcher.engine.model import caches, views
from launcher.engine.model.caches import State
from launcher.engine.model.hooks import intercept
from launcher.engine.model.layers import Anatomy
from launcher.planning.shape import PAGE_TOKENS


class Network:
    def __init__(
        self,
        model: nn.Module,
        anatomy: Anatomy,
        paged: PagedKV | None = None,
        replay: Step | None = None,
    ) -> None:
        self.model, self.anatomy, self.paged, self.replay = model, anatomy, paged, replay
        self.after_layer: Callable[[], None] = lambda: None
        leaves = self.new_state().leaves
        self._recurrent = [i for i, cache in enumerate(leaves) if caches.is_recurrent(cache)]
        self._slides = any(map(caches.is_sliding, leaves))
        self._batch: list[State] = []  # the rows of the last decode step
        self._stacked: dict[int, Any] = {}  # their recurrent state, while they stay together
        self._in_flight: list[mx.array] | None = None  # None unless a pass goes layer by layer
        for layer in model.layers:
            intercept(layer, self._around_layer)

    def new_state(self) -> State:
        return State(self.anatomy.make_caches(self.model))

    def reserve(self, state: State, capacity: int) -> None:
        state.reserve(capacity)
        if self.paged:
            self.paged.reserve(state.pages, capacity)

    def fork(self, source: State, length: int, capacity: int) -> State:
        state = source.fork(length, capacity)
        if self.paged:
            state.pages = self.paged.fork(source.pages, length)
            self.paged.reserve(state.pages, capacity)
        return state

    def prefill(self, chunks: Sequence[tuple[State, Sequence[int]]]) -> None:
        """Extend the states. No logits are computed: a prompt's last token is left to `decode`."""
        for state, _ in chunks:
            state.reserve(state.capacity)
        for group in [chunks] if chunks and self.anatomy.packs else [[chunk] for chunk in chunks]:
            tokens = mx.array([token for _, tokens in group for token in tokens], mx.uint32)
            counts = [len(tokens) for _, tokens in group]
            self._forward([state for state, _ in group], tokens, counts, layerwise=True)

    def extend(self, state: State, tokens: mx.array) -> mx.array:
        """Lazy logits after each of a few tokens."""
        return self._forward([state], tokens, [len(tokens)], layerwise=False)

    def decode(self, states: list[State], tokens: mx.array) -> tuple[mx.array, list[mx.array]]:
        """Lazy logits for one new token in each state, and the state to evaluate with them."""
        regrouped = states != self._batch
        if regrouped:
            self.dissolve()
            self._batch = states
            for index in self._recurrent if len(states) > 1 else ():
                self._stacked[index] = views.stack_states([s.leaves[index] for s in states])
                mx.eval(caches.arrays_of(self._stacked[index]))
        # A sliding cache is copied when it is cut to its window or grows. Not all layers at once.
        copies = self._slides and (regrouped or any(s.length % PAGE_TOKENS == 0 for s in states))
        logits = self._forward(states, tokens, [1] * len(states), layerwise=copies)
        # State that the logits do not depend on would otherwise pile up as an unevaluated graph.
        if not self.anatomy.direct:
            held = [cache for state in states for cache in state.leaves]
        else:
            held = [] if self._stacked else [states[0].leaves[i] for i in self._recurrent]
        held += self._stacked.values()
        return logits, [array for cache in held for array in caches.arrays_of(cache)]

    def dissolve(self) -> None:
        """Give each row of the decode batch its own recurrent state again."""
        for index, stacked in self._stacked.items():
            mx.eval(views.unstack_states(stacked, [s.leaves[index] for s in self._batch]))
        self.abandon()

    def abandon(self) -> None:
        self._batch, self._stacked = [], {}

    def _forward(
        self, states: list[State], tokens: mx.array, counts: list[int], layerwise: bool
    ) -> mx.array:
        packed = len(states) > 1 or bool(self.paged and self.anatomy.packs)
        layout = views.Layout([state.length for state in states], counts, packed)
        if self.replay and self.paged and not layerwise and max(counts) == 1:
            logits = self.replay(tokens, self.paged.table(layout, [s.pages for s in states]))
        else:
            logits = self._run_model(states, tokens, layout, layerwise)
        for state, count in zip(states, counts, strict=True):
            state.length += count
        return logits

    def _run_model(
        self, states: list[State], tokens: mx.array, layout: views.Layout, layerwise: bool
    ) -> mx.array:
        shown = self._show(states, layout)
        self._in_flight = [] if layerwise else None
        try:
            logits = self.model(tokens[:, None] if layout.packed else tokens[None], cache=shown)
            if layerwise:
                mx.eval(self._in_flight, [caches.arrays_of(c) for s in states for c in s.leaves])
        finally:
            self._in_flight = None
        return logits.reshape(-1, logits.shape[-1])

    def _show(self, states: list[State], layout: views.Layout) -> list[Any]:
        if len(states) == 1 and not (self.paged or self.anatomy.kv_bits):
            return states[0].caches
        paged = self.paged.views(layout, [s.pages for s in states]) if self.paged else None

        def view(index: int, cache: Any) -> Any:
            if caches.is_recurrent(cache):
                return self._stacked[index] if len(states) > 1 else cache
            if paged and caches.is_full(cache):
                return next(paged)
            return views.RowsView(layout, [state.leaves[index] for state in states])

        return caches.rebuild(states[0].caches, view)

    def _around_layer(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep at most two layers in flight, which bounds the activations at any depth."""
        output = call(*args, **kwargs)
        if self._in_flight is not None:
            arrays = [value for _, value in tree_flatten([output]) if isinstance(value, mx.array)]
            for held in caches.flatten([*args, *kwargs.values()]):
                for cache in held.caches if isinstance(held, views.RowsView) else [held]:
                    if caches.is_recurrent(cache) or caches.is_sliding(cache):
                        arrays += caches.detach(cache)
            mx.async_eval(arrays)
            mx.eval(self._in_flight)
            self._in_flight = arrays
            self.after_layer()
        return output
