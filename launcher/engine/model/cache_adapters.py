"""What an mlx-lm model is given in place of its caches, to reach many sequences' state at once."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from launcher.engine.model.caches import flatten
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.mlx_lm_compat import (
    ArraysCache,
    CacheList,
    create_attention_mask,
    scaled_dot_product_attention,
)
from launcher.engine.model.patching import patch
from launcher.engine.model.selection import Partition, Selection
from launcher.memory.model_spec import KVCacheGroup

_ATTENTION = "scaled_dot_product_attention"

KeysAndValues = tuple[mx.array, mx.array]


@dataclass(frozen=True)
class CausalMaskSpec:
    """Stands in for a mask, which differs from sequence to sequence."""

    window: int | None
    wants_array: bool


@dataclass(frozen=True, eq=False)
class KVHandle:
    """Stands in for keys and values. Any use but attention fails, so a trial finds out."""

    attend: Callable[[mx.array, float, CausalMaskSpec | None, mx.array | None], mx.array]


class _View:
    layout: ForwardBatch

    @property
    def offset(self) -> int | mx.array:
        return self.layout.offset

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return CausalMaskSpec(window_size, return_array)


class AttentionView(_View, ABC):
    """For a layer whose keys and values go straight to attention, which the store then does."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[KVHandle, KVHandle]:
        fetched = KVHandle(partial(self.attend, self.write(keys, values)))
        return fetched, fetched

    @abstractmethod
    def write(self, keys: mx.array, values: mx.array) -> Any:
        """Store this pass's tokens. The result goes to `attend`, once for each layer that reads."""

    @abstractmethod
    def attend(
        self,
        written: Any,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array: ...


class Batched(NamedTuple):
    """The rows of a decode step in batches, with a cache for each."""

    partition: Partition
    caches: list[Any]
    key: object = None  # equal where the batches and their masks are


@dataclass(eq=False)
class SequenceViews(_View):
    """For a layer that works on its state itself, and so runs once for each sequence or batch."""

    layout: ForwardBatch
    caches: list[Any]
    batched: Batched | None = None

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        recurrent = isinstance(self.caches[0], ArraysCache)
        return None if recurrent else super().make_mask(*args, **kwargs)


class LatentCache:
    """One sequence's part of a `SequenceViews`, with the face of mlx-lm's KVCache."""

    def __init__(
        self, pool: KVCacheGroup, past: int, append: Callable[[mx.array, mx.array], KeysAndValues]
    ) -> None:
        self.offset = past
        self._window, self._seen, self._append = (
            pool.window,
            past - pool.first_visible(past),
            append,
        )

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.offset += keys.shape[2]
        self.keys, self.values = self._append(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> KeysAndValues:
        return self.keys, self.values

    def mask(self, count: int, causal: CausalMaskSpec) -> Any:
        window = causal.window or self._window or None
        if self._window and self._seen + count <= (window or 0):
            window = None
        return create_attention_mask(count, self._seen, causal.wants_array, window)


@dataclass(eq=False)
class LatentBatch:
    """The same for rows that decode. Their keys are in no order, and the mask says which count."""

    offset: mx.array
    visible: mx.array | None
    append: Callable[[mx.array, mx.array], KeysAndValues]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.offset = self.offset + 1
        self.keys, self.values = self.append(keys, values)
        return self.keys, self.values

    def mask(self, count: int, causal: CausalMaskSpec) -> Any:
        if causal.window:
            raise TypeError("a batch's mask has no window")
        return self.visible


def route_attention(model: nn.Module) -> None:
    """Let the model's attention calls reach a view. Ordinary arrays take the stock path."""
    for name in {type(module).__module__ for module in model.modules()}:
        source = sys.modules.get(name)
        if source and getattr(source, _ATTENTION, None) is scaled_dot_product_attention:
            patch(source, _attention, _ATTENTION)


def _attention(
    call: Callable[..., mx.array],
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Any = None,
) -> mx.array:
    if isinstance(keys, KVHandle):
        return keys.attend(queries, scale, mask, sinks)
    return call(queries, keys, values, cache, scale, mask, sinks)


def per_sequence(call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a module once for each sequence, on `[1, tokens]`, if it is given `SequenceViews`.

    The rest of its layer, where most weights are, still runs as one batch.
    """
    given = flatten([*args, *kwargs.values()])
    views = [each for each in given if isinstance(each, SequenceViews)]
    if not views:
        return call(module, *args, **kwargs)
    view, layout = views[0], views[0].layout
    if partition := _common_partition(views):

        def run_batch(index: int, rows: Selection) -> Any:
            pick = partial(_pick_batch, view=view, index=index, rows=rows)
            return call(module, *map(pick, args), **{k: pick(v) for k, v in kwargs.items()})

        outputs = [run_batch(*each) for each in enumerate(partition.selections)]
        return tree_map(lambda *p: None if p[0] is None else partition.join(p), *outputs)

    def run(row: int) -> Any:
        keywords = {name: _pick(value, view, row) for name, value in kwargs.items()}
        return call(module, *(_pick(value, view, row) for value in args), **keywords)

    def join(*parts: Any) -> Any:
        if all(part is None for part in parts):
            return None
        spans = zip(parts, layout.query_lens, strict=True)
        return mx.concatenate([p if n == 1 else _turned(p, (1, n)) for p, n in spans])

    return tree_map(join, *map(run, range(len(view.caches)))) if layout.packed else run(0)


def _common_partition(views: list[SequenceViews]) -> Partition | None:
    """A module with several caches has one mask for them, so they must be arranged alike."""
    first, *rest = (view.batched for view in views)
    if first and all(each and each.key == first.key for each in rest):
        return first.partition
    return None


def _pick_batch(value: Any, view: SequenceViews, index: int, rows: Selection) -> Any:
    if isinstance(value, SequenceViews) and value.batched:
        return value.batched.caches[index]
    if isinstance(value, CausalMaskSpec) and view.batched:
        return view.batched.caches[index].mask(1, value)
    if isinstance(value, CacheList):
        return CacheList(*(_pick_batch(cache, view, index, rows) for cache in value.caches))
    if isinstance(value, AttentionView | ArraysCache):
        raise TypeError("one module holds state for the whole batch, and for a part of it")
    by_row = isinstance(value, mx.array) and value.shape[:1] == (rows.total,)
    return rows.take(value) if by_row else value


def _pick(value: Any, view: SequenceViews, row: int) -> Any:
    layout, count = view.layout, view.layout.query_lens[row]
    if isinstance(value, SequenceViews):
        return value.caches[row]
    if isinstance(value, CausalMaskSpec):
        return view.caches[row].mask(count, value)
    if isinstance(value, CacheList):
        return CacheList(*(_pick(cache, view, row) for cache in value.caches))
    if not layout.packed:
        return value
    if isinstance(value, AttentionView | ArraysCache):
        raise TypeError("one module holds state for the whole batch, and for one sequence")
    if not isinstance(value, mx.array) or value.shape[:1] != (layout.query_start_loc[-1],):
        return value
    start = layout.query_start_loc[row]
    if count == 1 or value.ndim == 1:  # of a sequence's positions, the first is its offset
        return value[start : start + 1]
    return _turned(value[start : start + count], (count, 1))


def _turned(array: mx.array, expected: tuple[int, int]) -> mx.array:
    if array.shape[:2] != expected:
        raise TypeError(f"{array.shape} does not begin with a sequence's tokens")
    return array.swapaxes(0, 1)
