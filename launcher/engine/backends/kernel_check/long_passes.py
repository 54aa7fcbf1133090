"""Check the CUDA stores' kernels that only a long prompt, a lone sequence or a large batch reaches.

The whole model on such passes would take too long, and too much memory. So each kind of layer gets
a store of its own, and random inputs of the model's shapes.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.activations import swish
from launcher.engine.backends.cuda import gated_delta
from launcher.engine.backends.cuda.block_pool import BlockPool
from launcher.engine.backends.cuda.expanded_attention import Expansion
from launcher.engine.backends.cuda.linear import dense_weight
from launcher.engine.backends.cuda.paged_attention import PagedStore
from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    Floats,
    attribute_failure,
    to_host,
)
from launcher.engine.backends.kernel_check.stores import ReferenceCheck
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import Scan
from launcher.memory.model_spec import PAGE_TOKENS

_KEY = "fast.paged_attention"

# Each pass's tokens that are only written, and then those that attend. The first chunk crosses a
# page's end. The second has a context that a Hopper GPU gives to another kernel.
_ATTENTION_PASSES = ((230, 36), (250, 36), (0, 1))
MAX_TOKENS = 3 * PAGE_TOKENS  # their working memory covers the references too
_EXPANDED_GROUPS = (slice(0, 1), slice(1, 3))  # of heads
# Each pass's query lengths. The first wraps around the chunked scan's ring of stages.
_RECURRENT_PASSES = ([70], [5], [1], [1])
_LARGE_BATCH = [1] * 12  # a thread of the scan then takes more rows
_STATE_COPIES = 6  # of a large batch's state: on the device, and the reference's old and new
_GATED_DELTA_PASSES = ([37], [2])  # two spans of the convolution, and then its history


def check(model: nn.Module, checks: Sequence[ReferenceCheck], available_bytes: int) -> None:
    """Raise FastPathFailed if a kernel is wrong. `checks` have seen the model's short passes."""
    for seen in checks:
        if not issubclass(seen.store_type, BlockPool):
            continue
        with attribute_failure(CheckedOp(_KEY, "a long pass")), closing(_LoneLayer(seen)) as layer:
            if seen.attention:
                layer.check_attention(model)
            elif seen.convolution:
                layer.check_recurrence(model, available_bytes)


class _LoneLayer:
    """Runs one layer's kernels on random inputs, in a store that holds only that layer."""

    def __init__(self, seen: ReferenceCheck) -> None:
        self._report = ErrorReport()
        self._seen = seen
        self._layer = seen.layer
        self._store: Any = seen.store_type([seen.layer])
        self._reference = ReferenceCheck(self._store, self._report, _KEY)
        self._generator = np.random.default_rng(0)
        self._context_lens = [0] * len(_LARGE_BATCH)
        recurrence = seen.layer.recurrence
        self._dtype = recurrence.dtype if recurrence else seen.layer.keys.dtype

    def close(self) -> None:
        self._store.free(range(len(_LARGE_BATCH)))
        self._reference.forget()

    def check_attention(self, model: nn.Module) -> None:
        """Attend in chunks and in a decode step, and for MLA also in the expanded form."""
        for num_written, num_tokens in _ATTENTION_PASSES:
            if num_written:
                mx.eval(self._write(num_written)[1])
            self._attend(num_tokens)
            self._check_pass()
        mla = next((module for module in model.modules() if "embed_q" in module), None)
        if mla and self._layer.view == "mla":
            self._attend_expanded(mla)
            self._check_pass()

    def check_recurrence(self, model: nn.Module, available_bytes: int) -> None:
        """Run one sequence, a large batch, and any prefill kernels of a gated delta layer."""
        has_room = _STATE_COPIES * len(_LARGE_BATCH) * self._store.layer_bytes <= available_bytes
        for query_lens in (*_RECURRENT_PASSES, *([_LARGE_BATCH] * 2 if has_room else [])):
            self._recur(query_lens)
            self._check_pass()
        for mixer in filter(gated_delta.has_prefill_kernels, model.modules()):
            if mixer.conv1d is self._seen.convolution:
                self._convolve_heads(mixer["conv1d"].weight)
                self._normalize_heads(mixer.norm)
                self._check_pass()

    def _check_pass(self) -> None:
        """Judge the last pass by itself, so that sound ones cannot hide its errors."""
        self._report.check()
        self._report.clear()

    def _random(self, *shape: int, deviation: float = 1) -> mx.array:
        values = deviation * self._generator.standard_normal(shape, np.float32)
        return mx.array(values).astype(self._dtype)

    def _next_view(self, query_lens: Sequence[int]) -> Any:
        """Return the layer's view for the next pass. Its methods compare their own results."""
        num_seqs = len(query_lens)
        is_paged = self._layer.pool.paged
        tables = [
            tuple(range(MAX_TOKENS // PAGE_TOKENS)) if is_paged else (seq,)
            for seq in range(num_seqs)
        ]
        for table in tables:
            self._store.allocate(table)
        context_lens = self._context_lens[:num_seqs]
        self._context_lens[:num_seqs] = map(sum, zip(context_lens, query_lens, strict=True))
        batch = ForwardBatch(context_lens, query_lens, True, num_draft_tokens=[0] * num_seqs)
        metadata = self._store.build_metadata(batch, tables)
        return self._reference.layer_caches(batch, metadata)[0].cache

    def _write(self, num_tokens: int) -> tuple[Any, mx.array]:
        """Write random keys and values. Return the pass's view, and what `attend` waits for."""
        view = self._next_view([num_tokens])
        parts = self._layer.keys, self._layer.values
        keys, values = (self._random(num_tokens, part.number, 1, part.size) for part in parts)
        return view, view.write(keys, values)

    def _attend(self, num_tokens: int) -> None:
        """Attend with queries whose scores have a deviation of about 1, whatever the scale."""
        assert self._seen.attention
        num_heads, scale, mask, sinks = self._seen.attention
        view, written = self._write(num_tokens)
        key_size, value_size = self._layer.keys.size, self._layer.values.size
        queries = self._random(num_tokens, num_heads, 1, key_size, deviation=key_size**-0.5 / scale)
        if self._layer.view == "mla":
            rope = self._random(num_tokens, num_heads, 1, value_size, deviation=value_size**-0.5)
            view.attend(written, queries, rope, scale)
        else:
            view.attend(written, queries, scale, mask, sinks)

    def _attend_expanded(self, mla: Any) -> None:
        """Run MLA's expanded form on a few random heads, against the absorbed form."""
        num_heads = _EXPANDED_GROUPS[-1].stop
        num_tokens = _ATTENTION_PASSES[0][1]
        latent_size, rope_size = self._layer.keys.size, self._layer.values.size
        shapes = [
            dense_weight(layer, self._random(1)).shape[1:]  # lazy, so nothing is dequantized
            for layer in (mla.embed_q, mla.unembed_out)
        ]
        key_weight, value_weight = (
            self._random(num_heads, *shape, deviation=latent_size**-0.5) for shape in shapes
        )
        view, written = self._write(num_tokens)
        expansion = Expansion(self._layer, view.layout, key_weight, value_weight, _EXPANDED_GROUPS)
        if PagedStore.decline(expansion.head):
            mx.eval(written)
            return
        view.expansion = expansion
        queries, rope_queries = (
            self._random(num_tokens, num_heads, 1, size, deviation=size**-0.5)
            for size in (key_weight.shape[2], rope_size)
        )
        op = CheckedOp(_KEY, "expanded latent attention")
        with attribute_failure(op):
            # The class's own method, since the view's would compare it as the absorbed form.
            actual = to_host(type(view).attend(view, written, queries, rope_queries, 1.0))
        absorbed = np.einsum("qhd,hld->qhl", to_host(queries)[:, :, 0], to_host(key_weight))
        latents = self._reference.latent_attention(0, absorbed, to_host(rope_queries)[:, :, 0])
        self._report.add(
            op, actual[:, :, 0], np.einsum("qhl,hdl->qhd", latents, to_host(value_weight))
        )

    def _recur(self, query_lens: Sequence[int]) -> None:
        """Run the convolution and the scan, with keys of unit length and slow decays."""
        view = self._next_view(query_lens)
        num_tokens = sum(query_lens)
        view.convolve(self._seen.convolution, self._random(num_tokens, 1, view.recurrence.channels))
        if self._seen.recurrence_rule:
            num_key_heads, delta = self._seen.recurrence_rule
            num_heads, value_size, key_size = view.recurrence.matrices
            q, k = self._random(2, num_tokens, 1, num_key_heads, key_size, deviation=key_size**-0.5)
            v = self._random(num_tokens, 1, num_heads, value_size)
            decay, gain = (
                mx.array(self._generator.uniform(low, high, v.shape[:-1]).astype(np.float32))
                for low, high in ((0.9, 1.0), (0.2, 0.8))
            )
            view.scan(Scan(q, k, v, decay, gain, delta))

    def _convolve_heads(self, weight: mx.array) -> None:
        """Run a gated delta layer's fused convolution, which continues the earlier passes."""
        op = CheckedOp(_KEY, "a gated delta layer's fused convolution")
        for query_lens in _GATED_DELTA_PASSES:
            view = self._next_view(query_lens)
            x = self._random(sum(query_lens), 1, view.recurrence.channels)
            with attribute_failure(op):
                q, k, v = (to_host(y)[:, 0] for y in gated_delta.convolve_heads(view, x, weight))
            (convolved,) = self._reference.convolved(weight, x)
            parts = np.split(swish(convolved), [q[0].size, 2 * q[0].size], axis=-1)
            queries, keys = (_unit_length(part.reshape(q.shape)) for part in parts[:2])
            expected = queries * q.shape[-1] ** -0.5, keys, parts[2].reshape(v.shape)
            for name, *pair in zip("qkv", (q, k, v), expected, strict=True):
                self._report.add(op._replace(case=(name, *query_lens)), *pair)

    def _normalize_heads(self, norm: Any) -> None:
        """Run a gated delta layer's fused output norm."""
        op = CheckedOp(_KEY, "a gated delta layer's fused norm")
        heads, gate = (self._random(37, len(norm.weight)) for _ in range(2))
        with attribute_failure(op):
            actual = to_host(gated_delta.normalize_heads(heads, norm, gate))
        x = to_host(heads)
        normalized = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + norm.eps)
        self._report.add(op, actual, normalized * to_host(norm.weight) * swish(to_host(gate)))


def _unit_length(x: Floats) -> Floats:
    return np.asarray(x / np.sqrt(np.square(x).sum(-1, keepdims=True) + gated_delta.QK_EPS))
