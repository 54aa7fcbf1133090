"""Forward passes over many sequences, with each layer on the first backend that takes it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.model import caches
from launcher.engine.model.backend import (
    Backend,
    Declined,
    ForwardPass,
    KVCachePool,
    LayerCache,
    Optimization,
    PaddedKVCachePool,
    Start,
    StoreType,
)
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patching import patch
from launcher.engine.model.selection import Partition, Selection
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, BlockChanges, ScheduledSeq
from launcher.memory.model_spec import RECURRENT_STATE, KVCacheGroup


class ForwardOutput(NamedTuple):
    logits: mx.array | None  # lazy: a row for each token of the work that wants them
    pending_state: list[mx.array]  # state to evaluate with them


@dataclass
class _LayerwiseEval:
    """Keeps at most two layers of a long pass in flight, which bounds activations at any depth."""

    after_layer: Callable[[], None] = lambda: None
    most_bytes: float = math.inf  # of MLX's buffers, with which the next layer may start
    shown: dict[int, LayerCache] = field(default_factory=dict)  # by the id of each cache
    in_flight: list[mx.array] | None = None  # None unless a pass goes layer by layer
    state_only: bool = False  # the pass gives no output
    reached: set[int] = field(default_factory=set)  # the caches that layers have been given

    def around_layer(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if self.in_flight is not None:
            given = {id(each) for each in caches.flatten([*args, *kwargs.values()])}
            mx.async_eval(arrays := self._needed(output, given & self.shown.keys()))
            mx.eval(self.in_flight)
            self.in_flight = arrays
            if mx.get_active_memory() > self.most_bytes:
                mx.synchronize()  # a GPU's finished buffers are freed by a thread that may lag
            self.after_layer()
        return output

    def _needed(self, output: Any, given: set[int]) -> list[mx.array]:
        """A prompt's chunk needs nothing that comes after its last write."""
        shown = [self.shown[key] for key in given]
        writers = [each.written for each in shown if each.written]
        self.reached |= given
        if self.state_only and self.reached == self.shown.keys() and len(writers) == len(shown):
            return [array for written in writers for array in written()]
        arrays = [value for _, value in tree_flatten([output]) if isinstance(value, mx.array)]
        return arrays + [array for each in shown for array in each.pending_state()]


class ModelRunner:
    def __init__(
        self, model: nn.Module, structure: CacheLayout, backends: Sequence[Backend]
    ) -> None:
        self.model, self.cache_layout, self.backends = model, structure, backends
        self.layerwise_eval = _LayerwiseEval()
        for backend in backends:
            backend.prepare(model, structure)
        for block in model.layers:
            patch(block, self.layerwise_eval.around_layer)
        groups: dict[tuple[StoreType, LayerCacheSpec], list[int]] = {}
        for index, layer in enumerate(structure.layers):
            answers = (backend.store_for(layer) for backend in backends)
            chosen = next(answer for answer in answers if not isinstance(answer, Declined))
            groups.setdefault((chosen, layer), []).append(index)
        self._indices = list(groups.values())
        self._pools = [layer.pool for _, layer in groups]
        self._makers = [maker for maker, _ in groups]
        self.reset()
        replays = (backend.replay(self._run, self.stores) for backend in backends)
        self.graph_runner = next((each for each in replays if not isinstance(each, Declined)), None)

    def reset(self) -> None:
        """Drop all state."""
        layers = self.cache_layout.layers
        self.stores: list[KVCachePool] = [
            make([layers[index] for index in indices])
            for make, indices in zip(self._makers, self._indices, strict=True)
        ]
        pairs = zip(self._pools, self.stores, strict=True)
        padded = [(pool, store) for pool, store in pairs if isinstance(store, PaddedKVCachePool)]
        self._padded = min(padded, key=lambda pair: not pair[0].paged, default=None)

    def optimizations(self) -> set[Optimization]:
        """Return the optimizations that the backends have really applied to the model's modules."""
        return {name for backend in self.backends for name in backend.optimizations(self.model)}

    def stores_of(self, pool: KVCacheGroup) -> list[KVCachePool]:
        return [store for own, store in zip(self._pools, self.stores, strict=True) if own == pool]

    def apply(self, changes: BlockChanges) -> None:
        freed = set(changes.freed)
        for store in self.stores if freed else ():
            store.free(freed)
        for pool, store in zip(self._pools, self.stores, strict=True):
            grown = [table[pool] for table in changes.grown]
            if isinstance(store, PaddedKVCachePool):
                store.allocate_padded(grown, changes.padding.get(pool, 0))
            else:
                for blocks in grown:
                    store.allocate(blocks)
            for copy in changes.copies:
                if copy.pool == pool:
                    store.restore(copy.target, store.save(copy.source))

    def forward(self, work: Sequence[ScheduledSeq], fed: mx.array | None = None) -> ForwardOutput:
        """`fed` holds the tokens of the work that wants logits, if they are still on the device.

        If no work wants logits, it is for all of it. A stage takes its hidden states in this way.
        """
        rows, logits, unsettled, done = [each for each in work if each.wants_logits], [], [], 0
        for group in self._passes([each for each in work if rows and not each.wants_logits]):
            self._pass(group, _tokens_of(group), paced=True)
        for group in self._passes(rows or list(work)):
            count = sum(each.length for each in group)
            if fed is None:
                tokens = _tokens_of(group)
            else:
                tokens = fed if count == len(fed) else fed[done : done + count]
            if order := self._in_lanes(group):
                group, tokens = [group[row] for row in order.wanted], order.take(tokens)
            paced = not rows or any(len(each.tokens) > 1 for each in group)
            output, state = self._pass(group, tokens, paced)
            if rows:
                logits.append(Partition([order]).join([output]) if order else output)
            unsettled += state
            done += count
        return ForwardOutput(mx.concatenate(logits) if logits else None, unsettled)

    def ahead(self, work: Sequence[ScheduledSeq], like: mx.array) -> Start | None:
        """For a replayed pass whose `fed`, of this shape and type, has yet to reach the host."""
        if not self.graph_runner or not (
            rows := self.graph_runner.rows_for([each.length for each in work])
        ):
            return None
        return self.graph_runner.ahead(ForwardPass(like, *self.build_metadata(work, rows)))

    def build_metadata(
        self, work: Sequence[ScheduledSeq], rows: int
    ) -> tuple[ForwardBatch, list[Any]]:
        """Where a pass reads and writes, if it is padded to so many sequences."""
        work = [*work, *[ScheduledSeq((), 0, dict.fromkeys(self._pools, ()))] * (rows - len(work))]
        packed = rows > 1 or (self.cache_layout.packs and self.backends[0].prefers_packed)
        layout = ForwardBatch(
            [each.position for each in work], [each.length for each in work], packed
        )
        return layout, [
            store.build_metadata(layout, [each.block_table[pool] for each in work])
            for pool, store in zip(self._pools, self.stores, strict=True)
        ]

    def _passes(self, work: list[ScheduledSeq]) -> Iterator[list[ScheduledSeq]]:
        if not self.cache_layout.packs and any(each.length > 1 for each in work):
            yield from ([each] for each in work)
        elif work:
            yield work

    def _in_lanes(self, work: list[ScheduledSeq]) -> Selection | None:
        """The order in which a store has the rows of a decode step. Pages come before slots."""
        if not self._padded or len(work) == 1 or any(each.length > 1 for each in work):
            return None
        pool, store = self._padded
        lanes = [store.lane_of(each.block_table[pool]) for each in work]
        return Selection(sorted(range(len(work)), key=lanes.__getitem__), len(work))

    def _pass(
        self, work: list[ScheduledSeq], tokens: mx.array, paced: bool
    ) -> tuple[mx.array, list[mx.array]]:
        work, rows = self._for_replay(work, paced)
        given, pacer = (
            ForwardPass(tokens, *self.build_metadata(work, rows or len(work))),
            self.layerwise_eval,
        )
        pacer.in_flight, pacer.state_only = [] if paced else None, not work[0].wants_logits
        try:
            if self.graph_runner and rows:
                logits = self.graph_runner(given)
                pacer.in_flight = [logits]
            else:
                logits = self._run(*given)
            unsettled = [array for each in pacer.shown.values() for array in each.pending_state()]
            if paced:
                mx.eval(pacer.in_flight, unsettled)
            return logits, unsettled
        finally:
            pacer.in_flight, pacer.shown, pacer.reached = None, {}, set()

    def _for_replay(
        self, work: list[ScheduledSeq], paced: bool
    ) -> tuple[list[ScheduledSeq], int | None]:
        """The work in a shape that is replayed, and its rows with padding; or no rows."""
        if not self.graph_runner:
            return work, None
        counts = [each.length for each in work]
        rows = self.graph_runner.rows_for(counts)
        if rows or paced or RECURRENT_STATE in self._pools or sum(counts) > MAX_CHECKED_TOKENS:
            return work, rows
        # All keys are stored before any is read, so each token can be a row of its own.
        apart = [
            ScheduledSeq((0,), w.position + n, w.block_table, True)
            for w in work
            for n in range(w.length)
        ]
        return apart, self.graph_runner.rows_for([1] * len(apart))

    def _run(self, tokens: mx.array, layout: ForwardBatch, located: Sequence[Any]) -> mx.array:
        shown: dict[int, LayerCache] = {}
        for store, indices, where in zip(self.stores, self._indices, located, strict=True):
            shown.update(zip(indices, store.layer_caches(layout, where), strict=True))
        self.layerwise_eval.shown = {id(each.cache): each for each in shown.values()}
        given = caches.rebuild(
            self.cache_layout.caches, (shown[i].cache for i in range(len(shown)))
        )
        logits = self.model(layout.shaped(tokens), cache=given)
        return logits.reshape(-1, logits.shape[-1])


def _tokens_of(work: list[ScheduledSeq]) -> mx.array:
    return mx.array([token for each in work for token in each.tokens], mx.uint32)
