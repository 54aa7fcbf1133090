"""Run forward passes over batches of sequences, with each layer on the first backend that can."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import caches
from launcher.engine.model.backend import (
    Backend,
    Declined,
    ForwardPass,
    KVCachePool,
    LayerCache,
    Optimization,
    PaddedKVCachePool,
    RollbackKVCachePool,
    Start,
    StoreType,
    TapingBackend,
    TappedForward,
)
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.eager_layers import EagerCaches, around_block_parts, defer_call
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.hidden_tap import HiddenTap
from launcher.engine.model.layerwise_eval import LayerwiseEval
from launcher.engine.model.multimodal.encoder import Encoder
from launcher.engine.model.multimodal.image_pass import split_at_images, with_images
from launcher.engine.model.patching import patch
from launcher.engine.model.selection import Partition, Selection
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, BlockChanges, ScheduledSeq
from launcher.memory.model_spec import KVCacheGroup


class ForwardOutput(NamedTuple):
    """The lazy results of `ModelRunner.forward`."""

    logits: mx.array | None  # a row for each token of the sequences that want logits
    pending_state: list[mx.array]  # cache state that must be evaluated with the logits


class ModelRunner:
    """Owns a model and the stores of its caches, and turns scheduled sequences into logits."""

    def __init__(
        self, model: nn.Module, cache_layout: CacheLayout, backends: Sequence[Backend]
    ) -> None:
        self.model = model
        self.cache_layout = cache_layout
        self.backends = backends
        self.layerwise_eval = LayerwiseEval()
        self.hidden_tap: HiddenTap | None = None  # set it before any graph is captured
        self.encoder: Encoder | None = None  # set if the model sees pictures
        for backend in backends:
            backend.prepare(model, cache_layout)
        for block in model.layers:
            patch(block, self.layerwise_eval.around_layer)
        groups: dict[tuple[StoreType, LayerCacheSpec], list[int]] = {}
        for index, layer in enumerate(cache_layout.layers):
            offers = (backend.store_for(layer) for backend in backends)
            store_type = next(offer for offer in offers if not isinstance(offer, Declined))
            groups.setdefault((store_type, layer), []).append(index)
        # These three lists have an entry for each store.
        self._cache_indices = list(groups.values())
        self._pools = [layer.pool for _, layer in groups]
        self._store_types = [store_type for store_type, _ in groups]
        self.reset()
        runners = (backend.replay(self._run_joined, self.stores) for backend in backends)
        self.graph_runner = next(
            (runner for runner in runners if not isinstance(runner, Declined)), None
        )

    def reset(self) -> None:
        """Drop all cached state, by making new stores."""
        if self.encoder:
            self.encoder.reset()
        layers = self.cache_layout.layers
        self.stores: list[KVCachePool] = [
            store_type([layers[index] for index in indices])
            for store_type, indices in zip(self._store_types, self._cache_indices, strict=True)
        ]
        pairs = zip(self._pools, self.stores, strict=True)
        padded = [(pool, store) for pool, store in pairs if isinstance(store, PaddedKVCachePool)]
        # The store whose lanes decide the order of a decode batch. Pages come before slots.
        self._ordering_store = min(padded, key=lambda pair: not pair[0].paged, default=None)
        self.taped_forward: TappedForward | None = None
        backend = self.backends[0]
        if isinstance(backend, TapingBackend) and all(store.uses_kernels for store in self.stores):
            self.taped_forward = backend.taped(self.model, self._run_tapped)

    def optimizations(self) -> set[Optimization]:
        """Return the optimizations that the backends have really applied to the model's modules."""
        return {name for backend in self.backends for name in backend.optimizations(self.model)}

    def stores_of(self, pool: KVCacheGroup) -> list[KVCachePool]:
        """Return the stores that hold the blocks of one KV cache group."""
        pairs = zip(self._pools, self.stores, strict=True)
        return [store for store_pool, store in pairs if store_pool == pool]

    def locate(self, cache_index: int) -> tuple[int, int]:
        """Return the index of a cache's store, and the cache's index among that store's layers."""
        return next(
            (store_index, indices.index(cache_index))
            for store_index, indices in enumerate(self._cache_indices)
            if cache_index in indices
        )

    def apply(self, changes: BlockChanges) -> None:
        """Free, roll back, allocate and copy blocks in the stores, as the scheduler has decided."""
        if freed := set(changes.freed):
            for store in self.stores:
                store.free(freed)
        for store in self.stores if changes.commits else ():
            if isinstance(store, RollbackKVCachePool):
                store.commit(changes.commits)
        for pool, store in zip(self._pools, self.stores, strict=True):
            grown = [block_table[pool] for block_table in changes.grown]
            if isinstance(store, PaddedKVCachePool):
                if changes.freed_nan:
                    store.zero_padding()
                store.allocate_padded(grown, changes.padding.get(pool, 0))
            else:
                for blocks in grown:
                    store.allocate(blocks)
            for copy in changes.copies:
                if copy.pool == pool:
                    store.restore(copy.target, store.save(copy.source))

    def forward(
        self, scheduled_seqs: Sequence[ScheduledSeq], input_ids: mx.array | None = None
    ) -> ForwardOutput:
        """Run one step: first the prefill chunks, and then the sequences that want logits.

        `input_ids` holds the tokens of the sequences that want logits, if those tokens are still
        on the device. If no sequence wants logits, it holds the tokens of all of them. A pipeline
        stage takes its hidden states through the same argument.
        """
        return self.forward_with_hidden(scheduled_seqs, input_ids)[0]

    def forward_with_hidden(
        self, scheduled_seqs: Sequence[ScheduledSeq], input_ids: mx.array | None = None
    ) -> tuple[ForwardOutput, mx.array | None]:
        """Do as `forward`, and also return what `hidden_tap` reads for the rows of `input_ids`."""
        sampled = [seq for seq in scheduled_seqs if seq.wants_logits]
        if sampled:
            prefills = [seq for seq in scheduled_seqs if not seq.wants_logits]
            for batch in self._split_into_passes(prefills):
                self._run_pass(batch, _tokens_of(batch), eval_per_layer=True)
        logits = []
        hidden_states = []
        pending_state = []
        start = 0
        for batch in self._split_into_passes(sampled or list(scheduled_seqs)):
            num_tokens = sum(seq.length for seq in batch)
            if input_ids is None:
                tokens = _tokens_of(batch)
            elif num_tokens == len(input_ids):
                tokens = input_ids
            else:
                tokens = input_ids[start : start + num_tokens]
            if order := self._lane_order(batch):
                batch = [batch[row] for row in order.rows]
                tokens = order.take(tokens)
            eval_per_layer = not sampled or any(len(seq.tokens) > 1 for seq in batch)
            output, hidden, state = self._run_pass(batch, tokens, eval_per_layer)
            if sampled:
                logits.append(Partition([order]).join([output]) if order else output)
            if hidden is not None:
                hidden_states.append(Partition([order]).join([hidden]) if order else hidden)
            pending_state += state
            start += num_tokens
        return ForwardOutput(_concatenated(logits), pending_state), _concatenated(hidden_states)

    def ahead(self, scheduled_seqs: Sequence[ScheduledSeq], like: mx.array) -> Start | None:
        """Prepare a graph's replay before its input, of the shape and dtype of `like`, arrives.

        Return a function that starts the pass, or None unless the pass is one whole graph.
        """
        if not self.graph_runner or not all(store.uses_kernels for store in self.stores):
            return None
        batch_size = self.graph_runner.rows_for([seq.length for seq in scheduled_seqs])
        if not batch_size:
            return None
        return self.graph_runner.ahead(self.graph_pass(like, scheduled_seqs, batch_size))

    def graph_pass(
        self,
        tokens: mx.array,
        seqs: Sequence[ScheduledSeq],
        batch_size: int,
        rows: Sequence[ScheduledSeq] = (),
    ) -> ForwardPass:
        """Return the pass of `seqs` for a graph of `batch_size` rows.

        `rows` has the same tokens as `seqs`, if the graph divides them in another way. A store
        without kernels runs outside the graph, so it gets `seqs` as they are, with no padding.
        """
        rows = rows or seqs
        padding = ScheduledSeq((), 0, dict.fromkeys(self._pools, ()))
        rows = [*rows, *[padding] * (batch_size - len(rows))]
        graph_batch = self._batch_of(rows)
        metadata = []
        for store in self.stores:
            if store.uses_kernels:
                metadata.append(_metadata_of(store, graph_batch, rows))
            else:
                batch = self._batch_of(seqs)
                layer_caches = store.layer_caches(batch, _metadata_of(store, batch, seqs))
                metadata.append(EagerCaches(layer_caches, store.layer.kind == "recurrent"))
        return ForwardPass(tokens, graph_batch, metadata)

    def _batch_of(self, seqs: Sequence[ScheduledSeq]) -> ForwardBatch:
        packed = len(seqs) > 1 or (self.cache_layout.packs and self.backends[0].prefers_packed)
        return ForwardBatch(
            [seq.position for seq in seqs],
            [seq.length for seq in seqs],
            packed,
            num_draft_tokens=[seq.num_draft_tokens for seq in seqs],
            rope_shifts=[seq.rope_shift for seq in seqs] if self.encoder else (),
        )

    def _split_into_passes(self, seqs: list[ScheduledSeq]) -> Iterator[list[ScheduledSeq]]:
        """Yield the batch of each pass, in order. A chunk with pictures runs by itself."""
        for has_images, group in groupby(seqs, lambda seq: bool(seq.images)):
            if not has_images:
                yield from self._pack(list(group))
            elif self.encoder and self.encoder.tower.traits.bidirectional:
                yield from ([part] for chunk in group for part in split_at_images(chunk))
            else:
                yield from ([chunk] for chunk in group)

    def _pack(self, seqs: list[ScheduledSeq]) -> Iterator[list[ScheduledSeq]]:
        """Yield one batch, or each sequence alone if the model cannot pack their tokens."""
        if not self.cache_layout.packs and any(seq.length > 1 for seq in seqs):
            yield from ([seq] for seq in seqs)
        else:
            yield seqs

    def _lane_order(self, batch: list[ScheduledSeq]) -> Selection | None:
        """Return the permutation that sorts a decode batch by lane, or None if none applies."""
        if not self._ordering_store or len(batch) == 1 or any(seq.length > 1 for seq in batch):
            return None
        pool, store = self._ordering_store
        lanes = [store.lane_of(seq.block_table[pool]) for seq in batch]
        return Selection(sorted(range(len(batch)), key=lanes.__getitem__), len(batch))

    def _run_pass(
        self, batch: list[ScheduledSeq], tokens: mx.array, eval_per_layer: bool
    ) -> tuple[mx.array, mx.array | None, list[mx.array]]:
        """Run one pass, as a graph if there is one. Return logits, hidden states, pending state."""
        rows, graph_batch_size = self._fit_to_graph(batch, eval_per_layer)
        layerwise = self.layerwise_eval
        layerwise.in_flight = [] if eval_per_layer else None
        layerwise.state_only = not batch[0].wants_logits
        try:
            if self.graph_runner and graph_batch_size:
                forward_pass = self.graph_pass(tokens, batch, graph_batch_size, rows)
                joined = self.graph_runner(forward_pass)
                layer_caches = [
                    layer_cache
                    for store_metadata in forward_pass.metadata
                    if isinstance(store_metadata, EagerCaches)
                    for layer_cache in store_metadata.layer_caches
                ]
                layerwise.in_flight = [joined]
                logits, hidden = (
                    self.hidden_tap.split(joined) if self.hidden_tap else (joined, None)
                )
            elif batch[0].images:
                logits, hidden = self._run_with_images(batch[0])
                layer_caches = list(layerwise.layer_caches.values())
            else:
                forward_batch = self._batch_of(batch)
                metadata = [_metadata_of(store, forward_batch, batch) for store in self.stores]
                if self.taped_forward and not eval_per_layer:
                    logits, hidden = self.taped_forward(tokens, forward_batch, metadata)
                else:
                    layerwise.launches_early = forward_batch.verifies
                    logits, hidden = self._run_tapped(tokens, forward_batch, metadata)
                layer_caches = list(layerwise.layer_caches.values())
            pending_state = [array for cache in layer_caches for array in cache.pending_state()]
            if eval_per_layer:
                mx.eval(layerwise.in_flight, pending_state)
            return logits, hidden, pending_state
        finally:
            layerwise.end_pass()

    def _run_with_images(self, chunk: ScheduledSeq) -> tuple[mx.array, mx.array | None]:
        assert self.encoder
        traits = self.encoder.tower.traits
        forward_batch = replace(self._batch_of([chunk]), bidirectional=traits.bidirectional)
        metadata = [_metadata_of(store, forward_batch, [chunk]) for store in self.stores]
        with with_images(self.model, traits, self.encoder.encodings, chunk) as tokens:
            return self._run_tapped(tokens, forward_batch, metadata)

    def _fit_to_graph(
        self, batch: list[ScheduledSeq], eval_per_layer: bool
    ) -> tuple[list[ScheduledSeq], int | None]:
        """Return the batch in a shape that has a graph and that graph's batch size, or else None.

        A batch that verifies draft tokens can be reshaped into a plain decode batch.
        """
        if not self.graph_runner or batch[0].images:
            return batch, None
        query_lens = [seq.length for seq in batch]
        batch_size = self.graph_runner.rows_for(query_lens)
        if batch_size or eval_per_layer:
            return batch, batch_size
        if sum(query_lens) > MAX_CHECKED_TOKENS:
            return batch, batch_size
        # All keys are stored before any is read, so each token can run as a row of its own. A
        # store of recurrent state joins the rows of one sequence again.
        single_tokens = [
            ScheduledSeq(
                () if is_draft else (0,),
                seq.position + offset,
                seq.block_table,
                wants_logits=True,
                num_draft_tokens=int(is_draft),
                rope_shift=seq.rope_shift,
            )
            for seq in batch
            for offset in range(seq.length)
            for is_draft in [offset >= len(seq.tokens)]
        ]
        return single_tokens, self.graph_runner.rows_for([1] * len(single_tokens))

    def _run_joined(self, *forward_pass: Any) -> mx.array:
        """Return the logits and any hidden states side by side, since a graph has one output."""
        is_cut = not all(store.uses_kernels for store in self.stores)
        with around_block_parts(self.model.layers if is_cut else (), defer_call):
            logits, hidden = self._run_tapped(*forward_pass)
        return logits if hidden is None else mx.concatenate([logits, hidden], axis=-1)

    def _run_tapped(self, *forward_pass: Any) -> tuple[mx.array, mx.array | None]:
        if self.hidden_tap:
            return self.hidden_tap.run(lambda: self._run(*forward_pass))
        return self._run(*forward_pass), None

    def _run(
        self, tokens: mx.array, forward_batch: ForwardBatch, metadata: Sequence[Any]
    ) -> mx.array:
        """Call the model on the stores' caches, and return logits as `[tokens, vocabulary]`."""
        layer_caches: dict[int, LayerCache] = {}
        per_store = zip(self.stores, self._cache_indices, metadata, strict=True)
        for store, indices, store_metadata in per_store:
            if isinstance(store_metadata, EagerCaches):
                store_caches = store_metadata.layer_caches
            else:
                store_caches = store.layer_caches(forward_batch, store_metadata)
            layer_caches.update(zip(indices, store_caches, strict=True))
        self.layerwise_eval.layer_caches = {
            id(layer_cache.cache): layer_cache for layer_cache in layer_caches.values()
        }
        leaves = (layer_caches[index].cache for index in range(len(layer_caches)))
        model_caches = caches.rebuild(self.cache_layout.caches, leaves)
        logits = self.model(forward_batch.shaped(tokens), cache=model_caches)
        return logits.reshape(-1, logits.shape[-1])


def _metadata_of(
    store: KVCachePool, forward_batch: ForwardBatch, seqs: Sequence[ScheduledSeq]
) -> Any:
    return store.build_metadata(forward_batch, [seq.block_table[store.layer.pool] for seq in seqs])


def _concatenated(arrays: list[mx.array]) -> mx.array | None:
    return mx.concatenate(arrays) if arrays else None


def _tokens_of(batch: list[ScheduledSeq]) -> mx.array:
    return mx.array([token for seq in batch for token in seq.tokens], mx.uint32)
