"""Let the layers that have no kernel run between the pieces of a replayed graph.

Such a layer's operations depend on each sequence's length, so they cannot be captured. While a step
is traced, its cache is a `DeferredCache`, and the module that gets that cache leaves a call to the
host in the graph. The rest of its block, such as its experts, stays inside the graph.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.backend import LayerCache
from launcher.engine.model.cache_adapters import CacheView, CausalMaskSpec
from launcher.engine.model.caches import flatten
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.mlx_lm_compat import CacheList
from launcher.engine.model.patching import Around, child_modules, patched

# Runs a module on its array arguments, which have a row for each token. The result has the first's
# shape and dtype.
EagerFunction = Callable[[Sequence[mx.array]], mx.array]

_ARRAY = object()  # marks the place of an array among a deferred call's arguments


class EagerCaches(NamedTuple):
    """In a pass that has a graph, the metadata of a store without kernels."""

    layer_caches: list[LayerCache]
    is_recurrent: bool = False


@dataclass(eq=False)
class DeferredCache(CacheView):
    """Stands in for a cache that is different at each replay."""

    layout: ForwardBatch
    is_recurrent: bool
    current: Callable[[], Any]  # returns the real cache, during a replay
    defer: Callable[[EagerFunction, Sequence[mx.array]], mx.array]  # puts a call in the graph

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.is_recurrent else super().make_mask(*args, **kwargs)


def around_block_parts(blocks: Iterable[nn.Module], around: Around) -> AbstractContextManager[None]:
    """Patch the children of these blocks, which are the modules that may be deferred."""
    return patched(
        (part for block in blocks for part in child_modules(block) if callable(part)), around
    )


def can_defer(arguments: Sequence[Any], output: Any, num_tokens: int) -> bool:
    """Return whether a module's call has the form of an `EagerFunction`.

    `arguments` are those other than its caches.
    """
    arrays = [argument for argument in arguments if isinstance(argument, mx.array)]
    return (
        all(isinstance(argument, mx.array | CausalMaskSpec | None) for argument in arguments)
        and {array.shape[:1] for array in arrays} == {(num_tokens,)}
        and isinstance(output, mx.array)
        and (output.shape, output.dtype) == (arrays[0].shape, arrays[0].dtype)
    )


def defer_call(call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a module now, or at each replay if it gets a `DeferredCache`."""
    arguments = [*args, *kwargs.values()]
    deferred = [cache for cache in flatten(arguments) if isinstance(cache, DeferredCache)]
    if not deferred:
        return call(module, *args, **kwargs)
    template = [_ARRAY if isinstance(argument, mx.array) else argument for argument in arguments]
    num_positional = len(args)
    names = list(kwargs)

    def run(arrays: Sequence[mx.array]) -> Any:
        unused = iter(arrays)
        values = [next(unused) if value is _ARRAY else _real(value) for value in template]
        keywords = dict(zip(names, values[num_positional:], strict=True))
        return call(module, *values[:num_positional], **keywords)

    return deferred[0].defer(run, [value for value in arguments if isinstance(value, mx.array)])


def _real(argument: Any) -> Any:
    if isinstance(argument, CacheList):
        return CacheList(*map(_real, argument.caches))
    return argument.current() if isinstance(argument, DeferredCache) else argument
