"""The first layer of each store that has kernels, against the textbook's arithmetic in NumPy."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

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

_KEY = "fast.paged_attention"


def compare(stores: Sequence[KVCachePool], tally: ErrorReport) -> None:
    """For as long as the stores live. Each pass must name the same sequences, in order."""
    for store in stores:
        if store.uses_kernels:
            vars(store)["layer_caches"] = _ReferenceCheck(
                store.layer, store.layer_caches, tally
            ).layer_caches


class _ReferenceCheck:
    def __init__(
        self, layer: LayerCacheSpec, show: Callable[..., list[LayerCache]], tally: ErrorReport
    ) -> None:
        self._layer, self._show, self._tally = layer, show, tally
        self._history: dict[tuple[str, int], list[Floats]] = defaultdict(list)

    def layer_caches(self, layout: ForwardBatch, located: Any) -> list[LayerCache]:
        shown = self._show(layout, located)
        view, self._layout = shown[0].cache, layout
        for name in ("write", "attend") if self._layer.pool.paged else ("convolve", "scan"):
            setattr(view, name, partial(getattr(self, name), getattr(view, name)))
        return shown

    def write(self, call: Any, keys: mx.array, values: mx.array) -> Any:
        self._remember(keys=keys.swapaxes(1, 2), values=values.swapaxes(1, 2))
        with attribute_failure(self._subject("attention")):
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
        with attribute_failure(subject := self._subject("attention")):
            mx.eval(output := call(written, q, scale, mask, sinks))
        pool = self._layer.pool
        latest = min((mask and mask.window) or np.inf, pool.window - pool.keep or np.inf)
        sinks = None if sinks is None else to_host(sinks)
        rows = self._rows(q.swapaxes(1, 2), output.swapaxes(1, 2))
        for row, (queries, actual) in enumerate(rows):
            keys, values = (_as_stored(x, self._layer) for x in self._recall(row, "keys", "values"))
            expected = _attention(scale * queries, keys, values, latest, self._layer, sinks)
            self._tally.add(subject, actual, expected)
        return output

    def convolve(self, call: Any, convolution: nn.Module, x: mx.array) -> mx.array:
        with attribute_failure(subject := self._subject("a recurrent layer's convolution")):
            mx.eval(output := call(convolution, x))
        self._remember(x=x)
        taps = to_host(convolution.weight)[..., 0].T
        bias = to_host(convolution.bias) if "bias" in convolution else 0
        for row, (actual,) in enumerate(self._rows(output)):
            (given,) = self._recall(row, "x")
            padded = np.pad(given, [(len(taps) - 1, 0), (0, 0)])
            expected = np.sum([t * padded[n : n + len(given)] for n, t in enumerate(taps)], axis=0)
            self._tally.add(subject, actual, expected[-len(actual) :] + bias)
        return output

    def scan(self, call: Any, scan: Scan) -> mx.array:
        with attribute_failure(subject := self._subject("a recurrent layer's scan")):
            mx.eval(output := call(scan))
        terms = {name: getattr(scan, name) for name in ("q", "k", "v", "decay", "gain")}
        for row, (actual, *given) in enumerate(self._rows(output, *terms.values())):
            states = self._history["state", row]
            expected, state = _scan(states.pop() if states else None, scan.delta, *given)
            states.append(state)
            self._tally.add(subject, actual, expected)
        return output

    def _subject(self, name: str) -> CheckedOp:
        return CheckedOp(_KEY, name, (self._layer, self._layout.decodes))

    def _rows(self, *arrays: mx.array) -> Iterator[tuple[Floats, ...]]:
        """Each sequence's tokens, from arrays that begin as the layout's tokens do."""
        flat = [to_host(array).reshape(-1, *array.shape[2:]) for array in arrays]
        return zip(
            *(np.split(each, self._layout.query_start_loc[1:-1]) for each in flat), strict=True
        )

    def _remember(self, **arrays: mx.array) -> None:
        for row, parts in enumerate(self._rows(*arrays.values())):
            for name, part in zip(arrays, parts, strict=True):
                self._history[name, row].append(part)

    def _recall(self, row: int, *names: str) -> list[Floats]:
        return [np.concatenate(self._history[name, row]) for name in names]


def _as_stored(heads: Floats, layer: LayerCacheSpec) -> Floats:
    if not (quantization := layer.quantization):
        return heads
    groups = heads.reshape(-1, quantization.group_size)
    least, top = groups.min(-1, keepdims=True), 2**quantization.bits - 1
    step = mx.array((groups.max(-1, keepdims=True) - least) / top).astype(layer.keys.dtype)
    step = to_host(step) + 1e-30
    return (np.round((groups - least) / step).clip(max=top) * step + least).reshape(heads.shape)


def _attention(
    q: Floats, k: Floats, v: Floats, latest: float, layer: LayerCacheSpec, sinks: Floats | None
) -> Floats:
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    key, query = np.arange(len(k)), np.arange(len(k) - len(q), len(k))[:, None, None]
    visible = (key <= query) & ((key < layer.pool.keep) | (key > query - latest))
    scores, cap = np.einsum("qhd,khd->qhk", q, k), layer.soft_cap
    scores = np.where(visible, cap * np.tanh(scores / cap) if cap else scores, -np.inf)
    total = np.logaddexp(np.logaddexp.reduce(scores, axis=-1), -np.inf if sinks is None else sinks)
    return np.einsum("qhk,khd->qhd", np.exp(scores - total[..., None]), v)


def _scan(state: Floats | None, delta: bool, *terms: Floats) -> tuple[Floats, Floats]:
    """As `Scan` defines it."""
    q, k, v, decay, gain = terms
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    state = np.zeros((*v.shape[1:], k.shape[-1]), np.float32) if state is None else state
    outputs = []
    for token in range(len(v)):
        state *= decay[token].reshape(len(state), 1, -1)
        missing = v[token] - delta * np.einsum("hvk,hk->hv", state, k[token])
        state += (gain[token][:, None] * missing)[..., None] * k[token][:, None]
        outputs.append(np.einsum("hvk,hk->hv", state, q[token]))
    return np.stack(outputs), state
