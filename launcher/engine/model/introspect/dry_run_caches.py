"""Views for a lazy trial. They refuse what a store could not do, and note what it must do."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import cache_adapters
from launcher.engine.model.cache_specs import LayerCacheSpec, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import RecurrentView, Scan
from launcher.engine.model.selection import Partition, Selection


class DryRunAttentionView(cache_adapters.AttentionView):
    def __init__(self, layout: ForwardBatch, layers: list[LayerCacheSpec], index: int) -> None:
        self.layout, self._layers, self._index = layout, layers, index

    def write(self, keys: mx.array, values: mx.array) -> Any:
        return values

    def attend(
        self, written: Any, q: mx.array, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        if not isinstance(mask, cache_adapters.CausalMaskSpec) and not (
            mask is None and self.layout.decodes
        ):
            raise TypeError("the model did not take its mask from a cache")
        layer = self._layers[self._index]
        window = mask.window if mask and mask.window != layer.pool.window else None
        self._layers[self._index] = replace(
            layer,
            has_sinks=layer.has_sinks or sinks is not None,
            mask_window=layer.mask_window or window,
        )
        return mx.zeros((*q.shape[:-1], written.shape[-1]), q.dtype)


def after_zeros(past: int, keys: mx.array, values: mx.array) -> cache_adapters.KeysAndValues:
    widths = [(0, 0), (0, 0), (past, 0), (0, 0)]
    return mx.pad(keys, widths), mx.pad(values, widths)


def latent_batch(layout: ForwardBatch) -> cache_adapters.LatentBatch:
    rows, past = len(layout.context_lens), layout.context_lens[0]
    mask = mx.ones((rows, 1, 1, past + 1), mx.bool_)
    return cache_adapters.LatentBatch(
        mx.array(layout.context_lens), mask, partial(after_zeros, past)
    )


def one_batch(layout: ForwardBatch, cache: Any) -> cache_adapters.SequenceViews:
    """A layer's state for a decode step, with no cache for any single row."""
    rows = len(layout.context_lens)
    partition = Partition([Selection(range(rows), rows)])
    return cache_adapters.SequenceViews(layout, [cache], cache_adapters.Batched(partition, [cache]))


@dataclass(eq=False)
class DryRunRecurrentView(RecurrentView):
    layout: ForwardBatch
    recurrence: Recurrence
    calls: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return self.calls == ["convolve", *["scan"] * any(self.recurrence.matrices)]

    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        taps, channels, dtype, _ = self.recurrence
        form = (
            convolution.weight.shape,
            convolution.stride,
            convolution.padding,
            convolution.dilation,
        )
        if form != ((channels, taps, 1), 1, 0, 1):
            raise TypeError("it is no plain convolution of each channel")
        if (x.shape, x.dtype) != ((self.layout.query_start_loc[-1], 1, channels), dtype):
            raise TypeError("the layer did not take its history from the view")
        self.calls.append("convolve")
        return x

    def scan(self, scan: Scan) -> mx.array:
        (heads, rows, columns), tokens = self.recurrence.matrices, self.layout.query_start_loc[-1]
        key_heads = scan.k.shape[2]
        expected = [(key_heads, columns)] * 2 + [(heads, rows), (heads,), (heads,)]
        given = scan.q, scan.k, scan.v, scan.decay, scan.gain
        if heads % key_heads or [a.shape for a in given] != [(tokens, 1, *s) for s in expected]:
            raise TypeError("it is no scan with one decay for each head")
        self.calls.append("scan")
        return scan.v
