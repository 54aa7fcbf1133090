"""Finding out how a model uses its caches, by running it lazily. Nothing is computed."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as stock

from launcher.engine.model import caches, views
from launcher.engine.model.hooks import child_modules, intercept

PAGED_HEAD_SIZES = (64, 96, 128, 256)


@dataclass(frozen=True)
class Anatomy:
    batches: bool = False  # several sequences can decode in one pass
    direct: bool = False  # keys and values go from the cache straight to attention
    packs: bool = False  # several prompts can be read in one pass
    page_shape: tuple[int, int] | None = None  # KV heads and head size, if the full layers can page
    kv_bits: int | None = None
    quantized: tuple[int | None, ...] = ()  # each cache's group size, where it is quantized
    max_kv_size: int | None = None

    def make_caches(self, model: nn.Module) -> list[Any]:
        def leaf(index: int, cache: Any) -> Any:
            if self.max_kv_size and caches.is_full(cache):
                return caches.BoundedKVCache(self.max_kv_size)
            if self.quantized and (group_size := self.quantized[index]):
                return stock.QuantizedKVCache(group_size, self.kv_bits)
            return cache

        return caches.rebuild(stock.make_prompt_cache(model), leaf)


def examine(model: nn.Module, kv_bits: int | None, max_kv_size: int | None) -> Anatomy:
    """Classify the model, and hook it up for the way in which it batches."""
    views.route_attention(model)
    leaves = list(caches.flatten(stock.make_prompt_cache(model)))
    if not all(caches.is_full(c) or caches.is_sliding(c) or caches.is_recurrent(c) for c in leaves):
        return Anatomy()
    recurrent = any(map(caches.is_recurrent, leaves))
    decode = views.Layout([2, 2], [1, 1], packed=True)
    layouts = [decode, views.Layout([2], [3], packed=False)]
    if all(_trace(model, layout) for layout in layouts):
        packs = not recurrent and bool(_trace(model, views.Layout([2, 2], [3, 2], packed=True)))
        anatomy = Anatomy(batches=True, direct=True, packs=packs)
        return _with_kv_options(anatomy, _trace(model, decode), kv_bits, max_kv_size)
    for layer in model.layers:
        for child in child_modules(layer):
            if child_modules(child) and callable(child):
                intercept(child, views.row_by_row)
    return Anatomy(batches=bool(_trace(model, decode)))


def _trace(model: nn.Module, layout: views.Layout) -> list[Any]:
    """The views after one lazy pass; empty if the model cannot work through them."""
    states = [caches.State(stock.make_prompt_cache(model)) for _ in layout.counts]
    for state, past in zip(states, layout.pasts, strict=True):
        model(mx.zeros((1, past), mx.int32), cache=state.caches)

    def view(index: int, cache: Any) -> Any:
        rows = [state.leaves[index] for state in states]
        return (
            views.stack_states(rows) if caches.is_recurrent(cache) else views.RowsView(layout, rows)
        )

    shown = caches.rebuild(states[0].caches, view)
    shape = (sum(layout.counts), 1) if layout.packed else (1, sum(layout.counts))
    try:
        logits = model(mx.zeros(shape, mx.int32), cache=shown)
    except Exception:  # whatever the model's own code raises at a stand-in
        return []
    return list(caches.flatten(shown)) if logits.shape[:2] == shape else []


def _with_kv_options(
    anatomy: Anatomy, seen: list[Any], kv_bits: int | None, max_kv_size: int | None
) -> Anatomy:
    full = {
        index: view
        for index, view in enumerate(seen)
        if isinstance(view, views.RowsView)
        and caches.is_full(view.caches[0])
        and view.caches[0].keys is not None
    }
    windowed = any(view.saw_window for view in full.values())
    if max_kv_size and full and not windowed:
        return replace(anatomy, max_kv_size=max_kv_size)
    groups = tuple(_group_size(full[i]) if i in full else None for i in range(len(seen)))
    if kv_bits and any(groups):
        return replace(anatomy, kv_bits=kv_bits, quantized=groups)
    arrays = [array for view in full.values() for array in caches.arrays_of(view.caches[0])]
    shapes = {(array.shape[1], array.shape[3], array.itemsize) for array in arrays}
    if len(shapes) == 1 and not windowed and not any(view.saw_sinks for view in full.values()):
        heads, size, item_bytes = shapes.pop()
        if size in PAGED_HEAD_SIZES and item_bytes == 2:
            return replace(anatomy, page_shape=(heads, size))
    return anatomy


def _group_size(view: views.RowsView) -> int | None:
    if view.saw_sinks:  # mlx-lm's quantized attention rejects them
        return None
    sizes = [array.shape[-1] for array in caches.arrays_of(view.caches[0])]
    return next((group for group in (64, 32) if all(size % group == 0 for size in sizes)), None)
