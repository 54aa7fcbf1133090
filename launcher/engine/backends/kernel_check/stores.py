"""Check the first layer of each store that has kernels against textbook arithmetic in NumPy."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    Floats,
    attribute_failure,
    to_host,
)
from launcher.engine.model.backend import KVCachePool, LayerCache
from launcher.engine.model.cache_adapters import CausalMaskSpec
from launcher.engine.model.cache_specs import LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import Scan


class AttentionCall(NamedTuple):
    """How the model calls a layer's attention."""

    num_heads: int
    scale: float
    mask: CausalMaskSpec | None = None
    sinks: mx.array | None = None


def compare(stores: Sequence[KVCachePool], report: ErrorReport, key: str) -> list["ReferenceCheck"]:
    """Make each store with kernels report its errors, for as long as that store lives.

    Every pass must then have the same sequences, in the same order. `key` is the setting that
    turns the stores off.
    """
    checks = []
    for store in stores:
        if store.uses_kernels:
            checks.append(ReferenceCheck(store, report, key))
            vars(store)["layer_caches"] = checks[-1].layer_caches
    return checks


class ReferenceCheck:
    """Wraps the methods of one layer's view, and repeats each call on a history kept in NumPy."""

    def __init__(self, store: KVCachePool, report: ErrorReport, key: str) -> None:
        self.store_type: Any = type(store)
        self.layer = store.layer
        # How the model has called the layer, so that other passes can be made up.
        self.attention: AttentionCall | None = None
        self.convolution: nn.Module | None = None
        self.recurrence_rule: tuple[int, bool] | None = None  # the key heads, and `Scan.delta`
        self._key = key
        self._layer_caches = store.layer_caches
        self._report = report
        self._history: dict[tuple[str, int], Floats] = {}  # every token's inputs
        self._states: dict[int, dict[int, Floats]] = defaultdict(dict)  # by sequence and position

    def layer_caches(self, forward_batch: ForwardBatch, metadata: Any) -> list[LayerCache]:
        """Return the store's caches, with the first layer's view wrapped."""
        layer_caches = self._layer_caches(forward_batch, metadata)
        view = layer_caches[0].cache
        self._forward_batch = forward_batch
        wrappers: dict[str, Callable[..., Any]] = {"convolve": self.convolve, "scan": self.scan}
        if self.layer.pool.paged:
            attend = self.attend_latent if self.layer.view == "mla" else self.attend
            wrappers = {"write": self.write, "attend": attend}
        for name, wrapper in wrappers.items():
            setattr(view, name, partial(wrapper, getattr(view, name)))
        return layer_caches

    def forget(self) -> None:
        """Free the history, without waiting for the garbage collector."""
        self._history.clear()
        self._states.clear()

    def write(self, call: Any, keys: mx.array, values: mx.array) -> Any:
        self._remember(keys=keys.swapaxes(1, 2), values=values.swapaxes(1, 2))
        with attribute_failure(self._checked_op("attention")):
            return call(keys, values)

    def attend(
        self,
        call: Any,
        written: Any,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: Any,
    ) -> mx.array:
        """Run the attention kernel, and compare each sequence's output."""
        self.attention = self.attention or AttentionCall(q.shape[1], scale, mask, sinks)
        op = self._checked_op("attention")
        with attribute_failure(op):
            output = call(written, q, scale, mask, sinks)
            mx.eval(output)
        pool = self.layer.pool
        window = min((mask and mask.window) or np.inf, pool.window - pool.keep or np.inf)
        sinks = None if sinks is None else to_host(sinks)
        seqs = self._split_by_seq(q.swapaxes(1, 2), output.swapaxes(1, 2))
        for seq_index, (queries, actual) in enumerate(seqs):
            keys, values = (
                _as_stored(x, self.layer) for x in self._recall(seq_index, "keys", "values")
            )
            expected = _attention(scale * queries, keys, values, window, self.layer, sinks)
            self._report.add(op, actual, expected)
        return output

    def attend_latent(
        self, call: Any, written: Any, queries: mx.array, rope_queries: mx.array, scale: float
    ) -> mx.array:
        """Run MLA's kernel, and compare it with attention over latent and rotary keys together."""
        self.attention = AttentionCall(queries.shape[1], scale)
        op = self._checked_op("latent attention")
        with attribute_failure(op):
            output = call(written, queries, rope_queries, scale)
            mx.eval(output)
        seqs = self._split_by_seq(*(x.swapaxes(1, 2) for x in (queries, rope_queries, output)))
        for seq_index, (seq_queries, seq_rope_queries, actual) in enumerate(seqs):
            expected = self.latent_attention(seq_index, scale * seq_queries, seq_rope_queries)
            self._report.add(op, actual, expected)
        return output

    def latent_attention(self, seq_index: int, queries: Floats, rope_queries: Floats) -> Floats:
        """Return the reference for MLA's absorbed form, for a sequence's scaled queries."""
        latent, rope_keys = self._recall(seq_index, "keys", "values")
        q = np.concatenate([queries, rope_queries], axis=-1)
        k = np.concatenate([latent, rope_keys], axis=-1)
        return _attention(q, k, latent, np.inf, self.layer, None)

    def convolve(self, call: Any, convolution: nn.Module, x: mx.array) -> mx.array:
        """Run the convolution kernel, and compare each sequence's output."""
        op = self._checked_op("a recurrent layer's convolution")
        with attribute_failure(op):
            output = call(convolution, x)
            mx.eval(output)
        self.convolution = convolution
        bias = to_host(convolution.bias) if "bias" in convolution else 0
        references = self.convolved(convolution.weight, x)
        for (actual,), expected in zip(self._split_by_seq(output), references, strict=True):
            self._report.add(op, actual, expected + bias)
        return output

    def convolved(self, weight: mx.array, x: mx.array) -> Iterator[Floats]:
        """Add `x` to the history, and yield each sequence's reference for the convolution."""
        self._remember(x=x)
        taps = to_host(weight)[..., 0].T
        for seq_index, query_len in enumerate(self._forward_batch.query_lens):
            (inputs,) = self._recall(seq_index, "x")
            padded = np.pad(inputs, [(len(taps) - 1, 0), (0, 0)])
            expected = np.sum(
                [tap * padded[shift : shift + len(inputs)] for shift, tap in enumerate(taps)],
                axis=0,
            )
            yield expected[-query_len:]

    def scan(self, call: Any, scan: Scan) -> mx.array:
        """Run the scan kernel, and compare each sequence's output."""
        op = self._checked_op("a recurrent layer's scan")
        with attribute_failure(op):
            output = call(scan)
            mx.eval(output)
        self.recurrence_rule = scan.k.shape[-2], scan.delta
        terms = {name: getattr(scan, name) for name in ("q", "k", "v", "decay", "gain")}
        for seq_index, (actual, *seq_terms) in enumerate(
            self._split_by_seq(output, *terms.values())
        ):
            position = self._forward_batch.context_lens[seq_index]
            state = self._states[seq_index].get(position)
            # The next pass may start after any of the draft tokens.
            num_draft_tokens = self._forward_batch.num_draft_tokens[seq_index]
            expected, states = _scan(state, scan.delta, 1 + num_draft_tokens, *seq_terms)
            first_kept = position + len(actual) + 1 - len(states)
            self._states[seq_index] = dict(enumerate(states, first_kept))
            self._report.add(op, actual, expected)
        return output

    def _checked_op(self, name: str) -> CheckedOp:
        return CheckedOp(self._key, name, (self.layer, self._forward_batch.decodes))

    def _split_by_seq(self, *arrays: mx.array) -> Iterator[tuple[Floats, ...]]:
        """Yield each sequence's part of these arrays, whose first two axes hold the tokens."""
        flat = [to_host(array).reshape(-1, *array.shape[2:]) for array in arrays]
        return zip(
            *(np.split(array, self._forward_batch.query_start_loc[1:-1]) for array in flat),
            strict=True,
        )

    def _remember(self, **arrays: mx.array) -> None:
        for seq_index, parts in enumerate(self._split_by_seq(*arrays.values())):
            for name, part in zip(arrays, parts, strict=True):
                earlier = self._history.get((name, seq_index), part[:0])
                kept = earlier[: self._forward_batch.context_lens[seq_index]]
                self._history[name, seq_index] = np.concatenate([kept, part])

    def _recall(self, seq_index: int, *names: str) -> list[Floats]:
        return [self._history[name, seq_index] for name in names]


def _as_stored(heads: Floats, layer: LayerCacheSpec) -> Floats:
    """Round keys or values as a quantized KV cache would."""
    if not (quantization := layer.quantization):
        return heads
    groups = heads.reshape(-1, quantization.group_size)
    minimum = groups.min(-1, keepdims=True)
    max_code = 2**quantization.bits - 1
    step = mx.array((groups.max(-1, keepdims=True) - minimum) / max_code).astype(layer.keys.dtype)
    step = to_host(step) + 1e-30
    return (np.round((groups - minimum) / step).clip(max=max_code) * step + minimum).reshape(
        heads.shape
    )


def _attention(
    q: Floats, k: Floats, v: Floats, window: float, layer: LayerCacheSpec, sinks: Floats | None
) -> Floats:
    """Compute causal attention for one sequence, on arrays of `[tokens, heads, size]`."""
    key = np.arange(len(k))
    query = np.arange(len(k) - len(q), len(k))[:, None, None]
    visible = (key <= query) & ((key < layer.pool.keep) | (key > query - window))
    by_kv_head = len(q), k.shape[1], q.shape[1] // k.shape[1], -1
    scores = np.einsum("qhgd,khd->qhgk", q.reshape(by_kv_head), k).reshape(*q.shape[:2], -1)
    cap = layer.soft_cap
    scores = np.where(visible, cap * np.tanh(scores / cap) if cap else scores, -np.inf)
    total = np.logaddexp(np.logaddexp.reduce(scores, axis=-1), -np.inf if sinks is None else sinks)
    weights = np.exp(scores - total[..., None]).reshape(by_kv_head)
    return np.asarray(np.einsum("qhgk,khd->qhgd", weights, v)).reshape(*q.shape[:2], -1)


def _scan(
    state: Floats | None, delta: bool, num_states: int, *terms: Floats
) -> tuple[Floats, Sequence[Floats]]:
    """Run the recurrence that `Scan` defines. Return the outputs, and the last `num_states`."""
    q, k, v, decay, gain = terms
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    state = np.zeros((*v.shape[1:], k.shape[-1]), np.float32) if state is None else state
    outputs = []
    states: deque[Floats] = deque(maxlen=num_states)
    for token in range(len(v)):
        state = state * decay[token].reshape(len(state), 1, -1)
        update = v[token] - delta * np.einsum("hvk,hk->hv", state, k[token])
        state += (gain[token][:, None] * update)[..., None] * k[token][:, None]
        outputs.append(np.einsum("hvk,hk->hv", state, q[token]))
        states.append(state)
    return np.stack(outputs), states
