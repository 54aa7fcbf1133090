"""The sizes of what a model's layers keep between passes."""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.registry import why_no_kernel
from launcher.engine.model import caches
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.mlx_lm_compat import ArraysCache, ChunkedKVCache, make_prompt_cache
from launcher.memory.model_spec import PAGE_TOKENS, CacheKind, KVCacheSpec


def groups_by_cache(model: nn.Module, structure: CacheLayout) -> list[list[KVCacheSpec]]:
    """For each of the model's caches, its parts as groups of one layer."""
    state = copy.deepcopy(structure.caches)
    model(mx.zeros((1, 2), mx.int32), cache=state)
    filled = list(caches.flatten(state))
    foreign = _foreign_groups(model) if any(map(_is_foreign, filled)) else {}
    return [
        [*foreign.get(index, ()), *_groups_of(layer, cache)]
        for index, (layer, cache) in enumerate(zip(structure.layers, filled, strict=True))
    ]


def _groups_of(layer: LayerCacheSpec, filled: Any) -> Iterator[KVCacheSpec]:
    """`filled` is the layer's own cache, after two tokens."""
    has_kernel = why_no_kernel(layer) is None
    if layer.pool.paged:
        _, window, keep = layer.pool
        bits = layer.quantization.bits if layer.quantization else None
        kind: CacheKind = "sliding" if window else "full"
        yield KVCacheSpec(kind, 1, layer.token_bytes, window, keep, bits, has_kernel=has_kernel)
    elif type(filled) is ArraysCache:
        for index, array in enumerate(filled.cache):
            if array is not None:
                is_conv = array.ndim == 3 and (index == 0 or array.shape[1] <= 8)
                kind = "conv" if is_conv else "recurrent"
                yield KVCacheSpec(kind, 1, array.nbytes, has_kernel=has_kernel)
    elif getattr(filled, "keys", None) is not None:
        token_bytes = sum(array.nbytes // array.shape[-2] for array in caches.arrays_of(filled))
        window = getattr(filled, "max_size", 0)
        if isinstance(filled, ChunkedKVCache):  # it is cut back only before each pass
            window = filled.chunk_size + 1
        yield KVCacheSpec("sliding" if window else "full", 1, token_bytes, window, opaque=True)


def _is_foreign(cache: Any) -> bool:
    return not hasattr(cache, "keys") and type(cache) is not ArraysCache


def _foreign_groups(model: nn.Module) -> dict[int, list[KVCacheSpec]]:
    """A cache class of the model's own is measured from outside, as a line through two points."""
    state, sizes = make_prompt_cache(model), []
    own = {n: cache for n, cache in enumerate(caches.flatten(state)) if _is_foreign(cache)}
    for _ in range(2):
        model(mx.zeros((1, PAGE_TOKENS), mx.int32), cache=state)
        sizes.append([cache.nbytes for cache in own.values()])
    return {
        index: [
            KVCacheSpec("full", 1, -(-(second - first) // PAGE_TOKENS), opaque=True),
            KVCacheSpec("recurrent", 1, max(2 * first - second, 0)),
        ]
        for index, first, second in zip(own, *sizes, strict=True)
    }
