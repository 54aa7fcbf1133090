"""Showing many sequences' caches to an mlx-lm model as if they were one batch's.

The model sees each token as a row of its own, `[tokens, 1, width]`, with a position for each. So
its matrix products run once over all tokens, and only attention is done sequence by sequence.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import base
from mlx_lm.models import cache as stock

from launcher.engine.model.caches import detach, flatten

_stock_attention = base.scaled_dot_product_attention


@dataclass(frozen=True)
class Layout:
    """Which tokens of a forward pass belong to which sequence."""

    pasts: Sequence[int]
    counts: Sequence[int]
    packed: bool  # `[tokens, 1]`; otherwise one sequence as `[1, tokens]`
    positions: mx.array | None = None  # in place of `pasts`, while a step is traced

    @cached_property
    def offset(self) -> int | mx.array:
        if self.positions is not None:
            return self.positions
        if not self.packed:
            return self.pasts[0]
        spans = zip(self.pasts, self.counts, strict=True)
        return mx.array([p for past, count in spans for p in range(past, past + count)])

    def split(self, heads: mx.array) -> list[mx.array]:
        """`[tokens, heads, 1, size]` into a `[1, heads, count, size]` for each sequence."""
        if not self.packed:
            return [heads[:]]  # a new handle: mlx-lm's quantized attention scales its own in place
        parts = mx.split(heads, list(accumulate(self.counts[:-1])))
        return [part if len(part) == 1 else part.swapaxes(0, 2) for part in parts]

    def join(self, parts: list[mx.array]) -> mx.array:
        if not self.packed:
            return parts[0]
        return mx.concatenate([p if p.shape[2] == 1 else p.swapaxes(0, 2) for p in parts])


@dataclass(frozen=True, eq=False)
class RowMasks:
    masks: list[Any]


@dataclass(frozen=True, eq=False)
class Fetched:
    """Stands in for keys and values. Any use but attention fails, which is how sizing finds out."""

    attend: Callable[[mx.array, float, Any, mx.array | None], mx.array]


class RowsView:
    """One attention layer's caches."""

    def __init__(self, layout: Layout, caches: list[Any]) -> None:
        self.layout, self.caches = layout, caches
        self.saw_sinks = self.saw_window = False

    @property
    def offset(self) -> int | mx.array:
        return self.layout.offset

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> Any:
        self.saw_window |= window_size is not None
        masks = [
            cache.make_mask(count, return_array=return_array, window_size=window_size)
            for cache, count in zip(self.caches, self.layout.counts, strict=True)
        ]
        return None if all(mask is None for mask in masks) else RowMasks(masks)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Fetched, Fetched]:
        layout = self.layout
        rows = zip(self.caches, layout.split(keys), layout.split(values), strict=True)
        held = [cache.update_and_fetch(k, v) for cache, k, v in rows]

        def attend(queries: mx.array, scale: float, mask: Any, sinks: mx.array | None) -> mx.array:
            self.saw_sinks |= sinks is not None
            if mask is None and max(layout.counts) > 1:
                raise TypeError("the model did not ask its cache for a mask")
            masks = [None] * len(held) if mask is None else mask.masks
            rows = zip(layout.split(queries), held, self.caches, masks, strict=True)
            return layout.join(
                [_stock_attention(q, *kv, c, scale, m, sinks) for q, kv, c, m in rows]
            )

        return Fetched(attend), Fetched(attend)


def stack_states(caches: list[Any]) -> Any:
    """One recurrent layer's states as a batch. They are of equal size, so nothing is padded."""
    stacked = stock.ArraysCache(len(caches[0].cache))
    for index, parts in enumerate(zip(*(cache.cache for cache in caches), strict=True)):
        if known := [part for part in parts if part is not None]:
            filled = [mx.zeros_like(known[0]) if part is None else part for part in parts]
            stacked[index] = mx.concatenate(filled)
    for cache in caches:
        cache.cache = [None] * len(cache.cache)
    return stacked


def unstack_states(stacked: Any, caches: list[Any]) -> list[mx.array]:
    for row, cache in enumerate(caches):
        cache.cache = [None if array is None else array[row : row + 1] for array in stacked.cache]
    stacked.cache = []
    return [array for cache in caches for array in detach(cache)]


def route_attention(model: nn.Module) -> None:
    """Let the model's attention calls reach a view. Ordinary arrays take the stock path."""
    for name in {type(module).__module__ for module in model.modules()}:
        source: Any = sys.modules.get(name)
        if getattr(source, "scaled_dot_product_attention", None) is _stock_attention:
            source.scaled_dot_product_attention = _attention


def _attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Any = None,
) -> mx.array:
    if isinstance(keys, Fetched):
        return keys.attend(queries, scale, mask, sinks)
    return _stock_attention(queries, keys, values, cache, scale, mask, sinks)


def row_by_row(call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a module once for each sequence if it is given a view.

    This is for attention that works on its keys itself, such as MLA. The rest of each layer, where
    most weights are, still runs as one batch.
    """
    view = next((c for c in flatten([*args, *kwargs.values()]) if isinstance(c, RowsView)), None)
    if view is None:
        return call(module, *args, **kwargs)
    rows = len(view.caches)

    def pick(value: Any, row: int) -> Any:
        if isinstance(value, RowsView):
            return value.caches[row]
        if isinstance(value, RowMasks):
            return value.masks[row]
        if isinstance(value, stock.CacheList):
            return stock.CacheList(*(pick(cache, row) for cache in value.caches))
        if isinstance(value, stock.ArraysCache):
            raise TypeError("one module holds both KV and recurrent state")
        if isinstance(value, mx.array) and value.shape[:1] == (rows,):
            return value[row : row + 1]
        return value

    def run(row: int) -> Any:
        keywords = {name: pick(value, row) for name, value in kwargs.items()}
        return call(module, *(pick(value, row) for value in args), **keywords)

    def join(*parts: Any) -> Any:
        return None if all(part is None for part in parts) else mx.concatenate(parts)

    return tree_map(join, *map(run, range(rows)))
