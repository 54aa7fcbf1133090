"""Stand-in caches for the dry run. They raise at what no store can do, and record what it must."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import cache_adapters
from launcher.engine.model.cache_specs import LayerCacheSpec, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.mla import LatentView
from launcher.engine.model.patches.ssm import RecurrentView, Scan
from launcher.engine.model.selection import Partition, Selection


class DryRunAttentionView(cache_adapters.AttentionView):
    """Records in `layers[index]` whether the layer uses attention sinks or a window of its own."""

    def __init__(
        self, forward_batch: ForwardBatch, layers: list[LayerCacheSpec], index: int
    ) -> None:
        self.layout = forward_batch
        self._layers = layers
        self._index = index

    def write(self, keys: mx.array, values: mx.array) -> Any:
        return values

    def attend(
        self, written: Any, q: mx.array, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        needs_no_mask = mask is None and self.layout.decodes
        if not (needs_no_mask or isinstance(mask, cache_adapters.CausalMaskSpec)):
            raise TypeError("the model did not take its mask from a cache")
        layer = self._layers[self._index]
        window = mask.window if mask and mask.window != layer.pool.window else None
        self._layers[self._index] = replace(
            layer,
            has_sinks=layer.has_sinks or sinks is not None,
            mask_window=layer.mask_window or window,
        )
        return mx.zeros((*q.shape[:-1], written.shape[-1]), q.dtype)


@dataclass(eq=False)
class DryRunLatentView(LatentView):
    """Checks that all heads of an MLA layer attend to one latent vector for each token."""

    layout: ForwardBatch

    def write(self, latent: mx.array, rope_keys: mx.array) -> Any:
        if not latent.shape[1:3] == rope_keys.shape[1:3] == (1, 1):
            raise TypeError("a token has more than one latent vector")
        return latent, rope_keys

    def attend(
        self, written: Any, queries: mx.array, rope_queries: mx.array, scale: float
    ) -> mx.array:
        latent, rope_keys = written
        expected = [(*queries.shape[:2], 1, x.shape[-1]) for x in (latent, rope_keys)]
        if [queries.shape, rope_queries.shape] != expected:
            raise TypeError("the queries do not have the shapes of the keys")
        return queries


def prepend_zeros(
    context_len: int, keys: mx.array, values: mx.array
) -> cache_adapters.KeysAndValues:
    """Put zeros before the new keys and values, in place of `context_len` cached tokens."""
    widths = [(0, 0), (0, 0), (context_len, 0), (0, 0)]
    return mx.pad(keys, widths), mx.pad(values, widths)


def latent_batch(forward_batch: ForwardBatch) -> cache_adapters.LatentBatch:
    """Make a latent layer's cache for a decode batch whose sequences are equally long."""
    context_lens = forward_batch.context_lens
    mask = mx.ones((len(context_lens), 1, 1, context_lens[0] + 1), mx.bool_)
    append = partial(prepend_zeros, context_lens[0])
    return cache_adapters.LatentBatch(mx.array(context_lens), mask, append)


def as_single_batch(forward_batch: ForwardBatch, cache: Any) -> cache_adapters.SequenceViews:
    """Wrap a batched cache so that its layer must run on the whole decode batch at once."""
    num_seqs = len(forward_batch.context_lens)
    partition = Partition([Selection(range(num_seqs), num_seqs)])
    batched = cache_adapters.Batched(partition, [cache])
    return cache_adapters.SequenceViews(forward_batch, [cache], batched)


@dataclass(eq=False)
class DryRunRecurrentView(RecurrentView):
    """Checks that a layer's convolution and scan have the shapes that `recurrence` predicts."""

    layout: ForwardBatch
    recurrence: Recurrence
    calls: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether the layer has handed all of its mixing over time to this view."""
        expected = ["convolve", "scan"] if any(self.recurrence.matrices) else ["convolve"]
        return self.calls == expected

    def convolve(self, convolution: nn.Module, x: mx.array) -> mx.array:
        taps, channels, dtype, *_ = self.recurrence
        form = (
            convolution.weight.shape,
            convolution.stride,
            convolution.padding,
            convolution.dilation,
        )
        if form != ((channels, taps, 1), 1, 0, 1):
            raise TypeError("the convolution is not a plain depthwise one")
        if (x.shape, x.dtype) != ((self.layout.query_start_loc[-1], 1, channels), dtype):
            raise TypeError("the layer did not take its history from the view")
        self.calls.append("convolve")
        return x

    def scan(self, scan: Scan) -> mx.array:
        heads, rows, columns = self.recurrence.matrices
        num_tokens = self.layout.query_start_loc[-1]
        key_heads = scan.k.shape[2]
        per_token = [(key_heads, columns), (key_heads, columns), (heads, rows), (heads,), (heads,)]
        expected = [(num_tokens, 1, *shape) for shape in per_token]
        actual = [term.shape for term in (scan.q, scan.k, scan.v, scan.decay, scan.gain)]
        if heads % key_heads or actual != expected:
            raise TypeError("the scan does not have one decay for each head")
        self.calls.append("scan")
        self.recurrence = self.recurrence._replace(key_heads=key_heads)
        return scan.v
