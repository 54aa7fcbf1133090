"""The objects that an mlx-lm model gets as its `cache`, which let it run on many sequences."""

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
    """Stands in for a causal mask, because the real mask differs from sequence to sequence."""

    window: int | None
    wants_array: bool
    sees_ahead: bool = False  # a token also sees the later tokens of its sequence in this pass


@dataclass(frozen=True, eq=False)
class KVHandle:
    """Stands in for keys and values. Any use except attention raises, which the dry run detects."""

    attend: Callable[[mx.array, float, CausalMaskSpec | None, mx.array | None], mx.array]


class CacheView:
    """The part of mlx-lm's cache interface that gives positions and masks."""

    layout: ForwardBatch

    @property
    def offset(self) -> int | mx.array:
        return self.layout.offset

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> Any:
        layers = self.layout.bidirectional
        sees_ahead = layers == "all" or (layers == "sliding" and bool(window_size))
        return CausalMaskSpec(window_size, return_array, sees_ahead)


class AttentionView(CacheView, ABC):
    """The cache of a layer whose keys and values go straight to attention, which the store runs."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[KVHandle, KVHandle]:
        handle = KVHandle(partial(self.attend, self.write(keys, values)))
        return handle, handle

    @abstractmethod
    def write(self, keys: mx.array, values: mx.array) -> Any:
        """Store this pass's keys and values. The result goes to each call of `attend`."""

    @abstractmethod
    def attend(
        self,
        written: Any,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """Attend from `q` to each sequence's cached tokens. `written` is the result of `write`."""


class Batched(NamedTuple):
    """A decode batch divided into sub-batches, with a cache for each."""

    partition: Partition
    caches: list[Any]
    key: object = None  # equal for two layers whose sub-batches and masks are the same


@dataclass(eq=False)
class SequenceViews(CacheView):
    """The cache of a layer whose own code works on its state.

    `per_sequence` runs such a layer once for each of `caches`, or once for each sub-batch.
    """

    layout: ForwardBatch
    caches: list[Any]
    batched: Batched | None = None
    # If set, gets a function for each call of a sequence, which repeats it on so many first tokens.
    repeats: list[list[Callable[[int], Any]]] | None = None

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        is_recurrent = isinstance(self.caches[0], ArraysCache)
        return None if is_recurrent else super().make_mask(*args, **kwargs)


class LatentCache:
    """One sequence's cache for a latent layer, with the interface of mlx-lm's `KVCache`.

    `append` stores new keys and values, and returns all that the sequence attends to.
    """

    def __init__(
        self,
        pool: KVCacheGroup,
        context_len: int,
        append: Callable[[mx.array, mx.array], KeysAndValues],
    ) -> None:
        self.offset = context_len
        self._window = pool.window
        self._num_visible = context_len - pool.first_visible(context_len)
        self._append = append

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.offset += keys.shape[2]
        self.keys, self.values = self._append(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> KeysAndValues:
        return self.keys, self.values

    def mask(self, query_len: int, causal: CausalMaskSpec) -> Any:
        """Build the real mask for `query_len` new tokens."""
        window = causal.window or self._window or None
        if self._window and self._num_visible + query_len <= (window or 0):
            window = None
        return create_attention_mask(query_len, self._num_visible, causal.wants_array, window)


@dataclass(eq=False)
class LatentBatch:
    """A latent layer's cache for a sub-batch of decoding sequences.

    Keys are not in order of position, and the `visible` mask says which ones count.
    """

    offset: mx.array
    visible: mx.array | None
    append: Callable[[mx.array, mx.array], KeysAndValues]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.offset = self.offset + 1
        self.keys, self.values = self.append(keys, values)
        return self.keys, self.values

    def mask(self, query_len: int, causal: CausalMaskSpec) -> Any:
        if causal.window:
            raise TypeError("a batch's mask has no window")
        return self.visible


def route_attention(model: nn.Module) -> None:
    """Patch the model's source modules so that attention on a `KVHandle` goes to its view.

    Attention on ordinary arrays still takes mlx-lm's path.
    """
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
    """Run a module separately for each sequence or sub-batch, if it is given `SequenceViews`.

    A sequence's input has the shape `[1, tokens]`. The rest of the block, which has most of the
    weights, still runs as one batch.
    """
    arguments = flatten([*args, *kwargs.values()])
    views = [argument for argument in arguments if isinstance(argument, SequenceViews)]
    if not views:
        return call(module, *args, **kwargs)
    view = views[0]
    forward_batch = view.layout
    if partition := _common_partition(views):

        def run_batch(index: int, rows: Selection) -> Any:
            select = partial(_select_batch, view=view, index=index, rows=rows)
            keywords = {name: select(value) for name, value in kwargs.items()}
            return call(module, *map(select, args), **keywords)

        outputs = [run_batch(index, rows) for index, rows in enumerate(partition.selections)]
        return tree_map(
            lambda *parts: None if parts[0] is None else partition.join(parts), *outputs
        )

    def run_seq(seq_index: int) -> Any:
        keywords = {name: _select_seq(value, view, seq_index) for name, value in kwargs.items()}
        seq_args = [_select_seq(value, view, seq_index) for value in args]
        seq_call = partial(call, module, *seq_args, **keywords)
        if view.repeats:
            view.repeats[seq_index].append(partial(_on_first_tokens, seq_call))
        return seq_call()

    def join(*parts: Any) -> Any:
        if all(part is None for part in parts):
            return None
        spans = zip(parts, forward_batch.query_lens, strict=True)
        return mx.concatenate(
            [
                part if length == 1 else _swap_batch_and_tokens(part, (1, length))
                for part, length in spans
            ]
        )

    if not forward_batch.packed:
        return run_seq(0)
    return tree_map(join, *map(run_seq, range(len(view.caches))))


def _on_first_tokens(seq_call: partial[Any], num_tokens: int) -> Any:
    """Repeat one sequence's call, with each array cut to its first tokens."""

    def cut(value: Any) -> Any:
        return value[:, :num_tokens] if isinstance(value, mx.array) else value

    keywords = {name: cut(value) for name, value in seq_call.keywords.items()}
    return seq_call.func(*map(cut, seq_call.args), **keywords)


def _common_partition(views: list[SequenceViews]) -> Partition | None:
    """Return the sub-batches that all these caches share, or None.

    A module with several caches has one mask for all of them, so their sub-batches must match.
    """
    first, *rest = (view.batched for view in views)
    if first and all(batched and batched.key == first.key for batched in rest):
        return first.partition
    return None


def _select_batch(value: Any, view: SequenceViews, index: int, rows: Selection) -> Any:
    """Narrow one argument of a module to the sub-batch with this index and these rows."""
    if isinstance(value, SequenceViews) and value.batched:
        return value.batched.caches[index]
    if isinstance(value, CausalMaskSpec) and view.batched:
        return view.batched.caches[index].mask(1, value)
    if isinstance(value, CacheList):
        return CacheList(*(_select_batch(cache, view, index, rows) for cache in value.caches))
    if isinstance(value, AttentionView | ArraysCache):
        raise TypeError("one module holds state for the whole batch, and for a part of it")
    is_per_row = isinstance(value, mx.array) and value.shape[:1] == (rows.total,)
    return rows.take(value) if is_per_row else value


def _select_seq(value: Any, view: SequenceViews, seq_index: int) -> Any:
    """Narrow one argument of a module to one sequence of the batch."""
    forward_batch = view.layout
    query_len = forward_batch.query_lens[seq_index]
    if isinstance(value, SequenceViews):
        return value.caches[seq_index]
    if isinstance(value, CausalMaskSpec):
        return view.caches[seq_index].mask(query_len, value)
    if isinstance(value, CacheList):
        return CacheList(*(_select_seq(cache, view, seq_index) for cache in value.caches))
    if not forward_batch.packed:
        return value
    if isinstance(value, AttentionView | ArraysCache):
        raise TypeError("one module holds state for the whole batch, and for one sequence")
    if not isinstance(value, mx.array) or value.shape[:1] != (forward_batch.query_start_loc[-1],):
        return value
    start = forward_batch.query_start_loc[seq_index]
    if (
        query_len == 1 or value.ndim == 1
    ):  # a 1-D array holds positions, and the first is the offset
        return value[start : start + 1]
    if value.shape[1:] == (1, 1, 1):  # a factor for each token's heads, as Mistral's queries have
        return value[start : start + query_len].swapaxes(0, 2)
    return _swap_batch_and_tokens(value[start : start + query_len], (query_len, 1))


def _swap_batch_and_tokens(array: mx.array, expected: tuple[int, int]) -> mx.array:
    """Convert between `[tokens, 1, ...]` and `[1, tokens, ...]`, after checking the shape."""
    if array.shape[:2] != expected:
        raise TypeError(f"{array.shape} does not begin with a sequence's tokens")
    return array.swapaxes(0, 1)
