"""Run a draft head on the stores and blocks of its model.

A head's KV layers come after the model's in the runner's cache layout. They share the model's
pages, so the prompt cache, the disk cache and preemption carry the head's state along.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import caches
from launcher.engine.model.backend import (
    Declined,
    ForwardPass,
    GraphRunner,
    KVCachePool,
    LayerCache,
)
from launcher.engine.model.cache_adapters import route_attention
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.hidden_tap import HiddenTap
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, BlockTable, ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.spec_decode.heads.base import DraftHead
from launcher.memory.model_spec import ModelSpec


class Span(NamedTuple):
    """Consecutive positions of one sequence in a drafter's pass."""

    position: int
    length: int
    block_table: BlockTable


def spans_of(scheduled_seqs: Sequence[ScheduledSeq]) -> list[Span]:
    return [Span(seq.position, seq.length, seq.block_table) for seq in scheduled_seqs]


class Prediction(NamedTuple):
    """For each position of a pass: a draft token's logits, and the input to predict the next."""

    logits: mx.array
    hidden: mx.array


@dataclass(frozen=True)
class BoundHead:
    """A head that is bound to its model, with the layout of its own caches."""

    head: DraftHead
    cache_layout: CacheLayout

    @classmethod
    def of(
        cls, head: DraftHead, model: nn.Module, kv_bits: int | None, max_kv_size: int | None
    ) -> "BoundHead":
        """Bind `head` to `model`, and patch it so that it can run on batches."""
        head.bind(model)
        if head.borrowed_caches():
            route_attention(head)
            return cls(head, CacheLayout([], [], batches=True, packs=True))
        return cls(head, infer_cache_layout(head, kv_bits, max_kv_size))

    def added_to(self, model_layout: CacheLayout) -> CacheLayout:
        """Return the model's layout with the head's layers, which the model itself never gets."""
        return replace(model_layout, layers=[*model_layout.layers, *self.cache_layout.layers])


class HeadRunner:
    """Runs passes of a head that predicts one token at a time, as graphs where possible."""

    def __init__(self, target: ModelRunner, bound: BoundHead) -> None:
        """`target` must have been made with the layout that `bound.added_to` returns."""
        self.target = target
        self.head = bound.head
        self.keeps_kv = bool(bound.cache_layout.layers)
        self._blanks = bound.cache_layout.caches
        target.hidden_tap = HiddenTap(self.head.tapped_modules())
        for backend in target.backends:
            backend.prepare(self.head, bound.cache_layout)
        num_layers = len(target.cache_layout.layers)
        own_caches = range(num_layers - len(bound.cache_layout.layers), num_layers)
        self._places = list(map(target.locate, self.head.borrowed_caches() or own_caches))
        self._store_indices = sorted({store_index for store_index, _ in self._places})
        backends = target.backends if all(store.uses_kernels for store in self.stores) else ()
        offers = (backend.replay(self._run_joined, self.stores) for backend in backends)
        self.graph_runner = next(
            (offer for offer in offers if not isinstance(offer, Declined)), None
        )

    @property
    def stores(self) -> list[KVCachePool]:
        """The target's stores that the head uses."""
        return [self.target.stores[index] for index in self._store_indices]

    def write(self, spans: Sequence[Span], tokens: mx.array, hidden: mx.array) -> list[mx.array]:
        """Store the head's KV for these positions. Evaluating the result computes nothing more."""
        forward_batch = self._batch_of(spans)
        layer_caches = self._layer_caches(forward_batch, self._metadata(forward_batch, spans))
        inputs = forward_batch.shaped(tokens), forward_batch.shaped(hidden)
        self.head.write_context(*inputs, self._as_head_takes(layer_caches))
        return [
            array for cache in layer_caches for array in (cache.written or cache.pending_state)()
        ]

    def predict(
        self,
        spans: Sequence[Span],
        tokens: mx.array,
        hidden: mx.array,
        num_rejected: mx.array | None = None,
    ) -> Prediction:
        """Store the head's KV for these positions, and start predicting a token for each.

        `num_rejected` needs graphs, and spans of one token. The device moves each back by that.
        """
        if self.graph_runner and (forward_pass := self._graph_pass(spans, tokens, hidden)):
            layout = replace(forward_pass.layout, num_rejected=num_rejected)
            joined = self.graph_runner(forward_pass._replace(layout=layout))
            return Prediction(*mx.split(joined, [joined.shape[-1] - hidden.shape[-1]], axis=-1))
        assert num_rejected is None
        forward_batch = self._batch_of(spans)
        layer_caches = self._layer_caches(forward_batch, self._metadata(forward_batch, spans))
        prediction = Prediction(*self._predict(tokens, hidden, forward_batch, layer_caches))
        pending_state = [array for cache in layer_caches for array in cache.pending_state()]
        mx.async_eval(prediction, pending_state)
        return prediction

    def run_once(self, model_spec: ModelSpec) -> None:
        """Run each kind of pass outside a graph, on made-up inputs. The stores must be empty.

        A kernel that cannot take the head's shapes then raises before any request needs it. Also,
        a layer may keep an array from its first call, and that must not be a tracer.
        """
        with self._dummy_blocks(model_spec) as block_table:
            spans = [Span(0, 2, block_table)]
            tokens = mx.arange(2, dtype=mx.uint32)
            hidden = mx.tile(self.head.embed(tokens), len(self.head.tapped_modules()))
            if self.keeps_kv:
                mx.eval(self.write(spans, tokens, hidden))
            mx.eval(self._run_joined(*self._plain_pass(spans, tokens, hidden)))

    def capture_graphs(
        self, model_spec: ModelSpec, max_num_seqs: int, max_depth: int, max_query_len: int
    ) -> None:
        """Capture a graph for each size of pass. The target's stores must be empty.

        A step drafts up to `max_depth` tokens for a sequence, and verifies up to `max_query_len`.
        """
        if graph_runner := self.graph_runner:
            with self._dummy_blocks(model_spec) as block_table:
                self._capture(graph_runner, block_table, max_num_seqs, max_depth, max_query_len)

    @contextmanager
    def _dummy_blocks(self, model_spec: ModelSpec) -> Iterator[BlockTable]:
        """Allocate one short sequence in the target's stores, and empty them afterwards."""
        blocks = BlockManager(model_spec)
        block_table = blocks.extend(blocks.empty, *[MAX_CHECKED_TOKENS] * 3)
        self.target.apply(blocks.take_changes())
        yield block_table
        mx.synchronize()
        self.target.reset()

    def _capture(
        self,
        graph_runner: GraphRunner,
        block_table: BlockTable,
        max_num_seqs: int,
        max_depth: int,
        max_query_len: int,
    ) -> None:
        def dummy_pass(num_tokens: int) -> ForwardPass:
            tokens = mx.arange(num_tokens, dtype=mx.uint32)
            spans = [Span(0, num_tokens, block_table)]
            forward_pass = self._graph_pass(spans, tokens, self.head.embed(tokens))
            assert forward_pass
            return forward_pass

        max_tokens = min(max_num_seqs * max_query_len, MAX_CHECKED_TOKENS)
        sizes = {graph_runner.rows_for([1] * (index + 1)) for index in range(max_tokens)}
        for num_tokens in sorted(filter(None, sizes), reverse=True):
            graph_runner.prepare(dummy_pass(num_tokens))
        graph_runner.check(lambda: dummy_pass(2), 2)

    def _graph_pass(
        self, spans: Sequence[Span], tokens: mx.array, hidden: mx.array
    ) -> ForwardPass | None:
        """Return the pass as a padded decode batch with a row for each token, if it has a graph."""
        assert self.graph_runner
        rows = [
            Span(position + offset, 1, block_table)
            for position, length, block_table in spans
            for offset in range(length)
        ]
        batch_size = self.graph_runner.rows_for([1] * len(rows))
        if not batch_size or len(rows) > MAX_CHECKED_TOKENS:
            return None
        if num_padding_rows := batch_size - len(rows):
            rows += [Span(0, 0, dict.fromkeys(rows[0].block_table, ()))] * num_padding_rows
            hidden = mx.pad(hidden, [(0, num_padding_rows), (0, 0)])
        return self._plain_pass(rows, tokens, hidden)

    def _plain_pass(self, spans: Sequence[Span], tokens: mx.array, hidden: mx.array) -> ForwardPass:
        """Return the arguments of `_run_joined`. The hidden states follow the stores' metadata."""
        forward_batch = self._batch_of(spans)
        return ForwardPass(tokens, forward_batch, [*self._metadata(forward_batch, spans), hidden])

    def _run_joined(
        self, tokens: mx.array, forward_batch: ForwardBatch, metadata: Sequence[Any]
    ) -> mx.array:
        """Return the logits and hidden states side by side, since a graph has one output."""
        *store_metadata, hidden = metadata
        layer_caches = self._layer_caches(forward_batch, store_metadata)
        logits, hidden = self._predict(tokens, hidden, forward_batch, layer_caches)
        return mx.concatenate([logits.astype(hidden.dtype), hidden], axis=-1)

    def _predict(
        self,
        tokens: mx.array,
        hidden: mx.array,
        forward_batch: ForwardBatch,
        layer_caches: list[LayerCache],
    ) -> tuple[mx.array, mx.array]:
        inputs = forward_batch.shaped(tokens), forward_batch.shaped(hidden)
        logits, hidden = self.head.predict(*inputs, self._as_head_takes(layer_caches))
        return logits.reshape(len(tokens), -1), hidden.reshape(len(tokens), -1)

    def _batch_of(self, spans: Sequence[Span]) -> ForwardBatch:
        packed = len(spans) > 1 or self.target.backends[0].prefers_packed
        positions, lengths, _ = zip(*spans, strict=True)
        return ForwardBatch(positions, lengths, packed, is_draft=True)

    def _metadata(self, forward_batch: ForwardBatch, spans: Sequence[Span]) -> list[Any]:
        return [
            store.build_metadata(
                forward_batch, [span.block_table[store.layer.pool] for span in spans]
            )
            for store in self.stores
        ]

    def _layer_caches(
        self, forward_batch: ForwardBatch, metadata: Sequence[Any]
    ) -> list[LayerCache]:
        """Return the cache of each of the head's layers, for one pass."""
        per_store = {
            index: self.target.stores[index].layer_caches(forward_batch, store_metadata)
            for index, store_metadata in zip(self._store_indices, metadata, strict=True)
        }
        return [per_store[store_index][layer] for store_index, layer in self._places]

    def _as_head_takes(self, layer_caches: list[LayerCache]) -> list[Any]:
        leaves = [layer_cache.cache for layer_cache in layer_caches]
        return caches.rebuild(self._blanks, iter(leaves)) if self.keeps_kv else leaves
