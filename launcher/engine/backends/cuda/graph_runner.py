"""Run short forward passes, such as decode steps, by replaying CUDA graphs.

The kernels reach all cached state by address, so a pass is a function of only its tokens, their
positions, and the block tables of each KV cache pool. Layers without a kernel run on the host's
command, between the pieces of a graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda import acceptance
from launcher.engine.backends.cuda.block_pool import PAST_WORD, ROW_WORDS
from launcher.engine.backends.cuda.graph import (
    Argument,
    Difference,
    Downloader,
    GraphCache,
    call_host,
)
from launcher.engine.backends.cuda.graph.graph_cache import FALLBACK_WARNING
from launcher.engine.backends.cuda.tiling import MAX_GRAPH_TOKENS
from launcher.engine.model.backend import Forward, ForwardPass, LayerCache, Start
from launcher.engine.model.eager_layers import DeferredCache, EagerCaches, EagerFunction
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.sampling import Acceptance, Readable


def padded_batch_size(num_seqs: int) -> int:
    """Round a batch size up to 1, 2, 3, 4, 6, 8, 12, 16, 24..., so that few graphs are needed."""
    unit = 1 << max((num_seqs - 1).bit_length() - 2, 0)
    return -(-num_seqs // unit) * unit


class CudaGraphRunner:
    """Implements `GraphRunner` with one CUDA graph for each tuple of query lengths."""

    def __init__(self, forward: Forward, fuse: bool, has_eager_layers: bool = False) -> None:
        def step(
            tokens: mx.array, positions: mx.array, *tables: mx.array, query_lens: Sequence[int]
        ) -> mx.array:
            # The graph must allow for draft tokens. The tables say how many there really are.
            max_draft_tokens = [query_len - 1 for query_len in query_lens]
            batch = ForwardBatch([], query_lens, True, positions, max_draft_tokens)
            metadata: list[Any] = list(tables)
            for store_index in self._eager_caches:
                metadata.insert(store_index, self._deferred_caches(store_index, batch))
            return forward(tokens, batch, metadata)

        self._graphs = GraphCache(step, fuse, has_eager_layers)
        self._downloader = Downloader()
        self._last_start_loc: tuple[tuple[int, ...], mx.array] | None = None
        # Of the pass that is running: its tokens without the padding, and its caches by store.
        self._num_tokens = 0
        self._eager_caches: dict[int, EagerCaches] = {}
        self._fuse = fuse
        self._prepared: set[tuple[int, ...]] = set()  # the `query_lens` that `prepare` was given
        self._is_lazy = False

    @property
    def fuses(self) -> bool:
        return self._fuse and self._graphs.has_graphs

    @property
    def warnings(self) -> list[str]:
        return [FALLBACK_WARNING % reason for reason in self._graphs.fallback_reasons]

    def rows_for(self, query_lens: Sequence[int]) -> int | None:
        """Return the batch size that a pass must be padded to, or None if it has no graph.

        A pass with several tokens per sequence has a graph only if `prepare` was given its shape.
        """
        if max(query_lens) > 1:
            return len(query_lens) if tuple(query_lens) in self._prepared else None
        batch_size = padded_batch_size(len(query_lens))
        return batch_size if batch_size <= MAX_GRAPH_TOKENS else None

    def __call__(self, forward_pass: ForwardPass) -> mx.array:
        arguments = self._begin(forward_pass)
        try:
            output = self._graphs(*arguments, query_lens=_padded_query_lens(forward_pass))
        finally:
            self._eager_caches = {}
        return _unpadded(output, forward_pass)

    def ahead(self, forward_pass: ForwardPass) -> Start:
        """Do the host's work for a pass now, and return a function that runs it on its tokens."""
        placeholder_tokens, *tables = _graph_arguments(forward_pass)
        assert isinstance(placeholder_tokens, mx.array)
        graph = self._graphs.get_or_capture(
            placeholder_tokens, *tables, query_lens=_padded_query_lens(forward_pass)
        )
        if not graph:
            like = forward_pass.tokens
            return lambda data: self(
                forward_pass._replace(tokens=mx.array(data).view(like.dtype).reshape(like.shape))
            )
        padded = np.zeros(placeholder_tokens.nbytes, np.uint8)

        def start(input_ids: np.ndarray) -> mx.array:
            padded[: input_ids.nbytes] = input_ids.view(np.uint8)
            return _unpadded(graph(padded, *tables), forward_pass)

        return start

    def upload(self, values: np.ndarray) -> mx.array:
        return self._graphs.upload(values)

    def download(self, array: mx.array) -> np.ndarray:
        return self._graphs.download(array)

    def start_download(self, array: mx.array) -> Readable:
        return self._downloader.start(array)

    def accept(
        self, input_ids: mx.array, sampled: mx.array, query_lens: Sequence[int], num_spare: int
    ) -> Acceptance:
        query_start_loc = self._query_start_loc(tuple(query_lens))
        return acceptance.accept(input_ids, sampled, query_start_loc, max(query_lens) + num_spare)

    def take_rows(self, matrix: mx.array, rows: mx.array) -> mx.array:
        return acceptance.take_rows(matrix, rows)

    def prepare(self, forward_pass: ForwardPass) -> None:
        query_lens = _padded_query_lens(forward_pass)
        is_put_off = self._is_lazy and self._prepared  # the first graph sizes the shared arena
        if is_put_off or self._graphs.get_or_capture(
            *self._begin(forward_pass), query_lens=query_lens
        ):
            self._prepared.add(query_lens)
        self._eager_caches = {}

    def capture_lazily(self) -> None:
        self._is_lazy = True

    def check(self, make_pass: Callable[[], ForwardPass], num_seqs: int) -> None:
        """Compare a replayed decode step with the eager one, and stop replaying if they differ."""
        if not self._is_lazy:
            self._graphs.check(lambda: self._begin(make_pass()), query_lens=(1,) * num_seqs)
        self._eager_caches = {}

    def _query_start_loc(self, query_lens: tuple[int, ...]) -> mx.array:
        """Return each sequence's first row, and the total. Most steps reuse the last array."""
        if not (self._last_start_loc and self._last_start_loc[0] == query_lens):
            start_loc = np.array([0, *accumulate(query_lens)], np.int32)
            self._last_start_loc = query_lens, self.upload(start_loc)
        return self._last_start_loc[1]

    def _begin(self, forward_pass: ForwardPass) -> list[Argument]:
        """Keep what a pass's calls to the host need, and return its graph's arguments."""
        self._num_tokens = len(forward_pass.tokens)
        self._eager_caches = {
            store_index: metadata
            for store_index, metadata in enumerate(forward_pass.metadata)
            if isinstance(metadata, EagerCaches)
        }
        return _graph_arguments(forward_pass)

    def _deferred_caches(self, store_index: int, batch: ForwardBatch) -> EagerCaches:
        """Return stand-ins for a store's caches, which find those of each replayed pass."""

        def current(layer_index: int) -> Any:
            return self._eager_caches[store_index].layer_caches[layer_index].cache

        layer_caches, is_recurrent = self._eager_caches[store_index]
        stand_ins = [
            DeferredCache(batch, is_recurrent, partial(current, layer_index), self._defer)
            for layer_index in range(len(layer_caches))
        ]
        return EagerCaches([LayerCache(stand_in) for stand_in in stand_ins], is_recurrent)

    def _defer(self, function: EagerFunction, inputs: Sequence[mx.array]) -> mx.array:
        """Have the host run `function` at each replay, on the rows that are not padding."""

        def run(arrays: Sequence[mx.array]) -> mx.array:
            num_padding_rows = len(arrays[0]) - self._num_tokens
            if not num_padding_rows:
                return function(arrays)
            output = function([array[: self._num_tokens] for array in arrays])
            return mx.pad(output, [(0, num_padding_rows), *[(0, 0)] * (output.ndim - 1)])

        return call_host(run, inputs)


def _unpadded(output: mx.array, forward_pass: ForwardPass) -> mx.array:
    """Drop the rows of the output that belong to padding."""
    return output if len(output) == len(forward_pass.tokens) else output[: len(forward_pass.tokens)]


def _padded_query_lens(forward_pass: ForwardPass) -> tuple[int, ...]:
    """Return the query lengths as the model sees them: a padding sequence has one token."""
    return tuple(query_len or 1 for query_len in forward_pass.layout.query_lens)


def _graph_arguments(forward_pass: ForwardPass) -> list[Argument]:
    """Return a graph's inputs: the padded tokens, their positions, and the stores' tables."""
    tokens, forward_batch, metadata = forward_pass
    tables = [table for table in metadata if not isinstance(table, EagerCaches)]
    spans = zip(forward_batch.rope_starts, _padded_query_lens(forward_pass), strict=True)
    positions = np.array(
        [start + offset for start, query_len in spans for offset in range(query_len)],
        np.int32,
    )
    num_padding_tokens = len(positions) - len(tokens)
    if num_padding_tokens:
        tokens = mx.pad(tokens, [(0, num_padding_tokens), (0, 0)][: tokens.ndim])
    # A pipeline stage after the first gets a hidden state for each token, and keeps its dtype.
    tokens = tokens if tokens.ndim > 1 else tokens.astype(mx.uint32)
    if (num_rejected := forward_batch.num_rejected) is None:
        return [tokens, positions, *tables]
    tables = [
        Difference(table, num_rejected, PAST_WORD, ROW_WORDS)
        if isinstance(table, np.ndarray)
        else table
        for table in tables
    ]
    return [tokens, Difference(positions, num_rejected), *tables]
