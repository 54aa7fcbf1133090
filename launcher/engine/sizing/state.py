"""Measure the KV cache and recurrent state that a model's layers keep between passes."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.registry import why_no_cpu_kernel, why_no_kernel
from launcher.engine.model import caches
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.mlx_lm_compat import ArraysCache, ChunkedKVCache, make_prompt_cache
from launcher.memory.model_spec import PAGE_TOKENS, CacheKind, KVCacheSpec


def kv_cache_specs(model: nn.Module, cache_layout: CacheLayout) -> list[list[KVCacheSpec]]:
    """For each of the model's caches, return a one-layer `KVCacheSpec` for each of its parts."""
    state = copy.deepcopy(cache_layout.caches)
    model(mx.zeros((1, 2), mx.int32), cache=state)
    filled = list(caches.flatten(state))
    custom_specs = _measure_custom_caches(model) if any(map(_is_custom, filled)) else {}
    return [
        [*custom_specs.get(index, ()), *_specs_of(layer, cache)]
        for index, (layer, cache) in enumerate(zip(cache_layout.layers, filled, strict=True))
    ]


def _specs_of(layer: LayerCacheSpec, filled: Any) -> Iterator[KVCacheSpec]:
    """Yield the specs of one cache. `filled` is mlx-lm's cache object after two tokens."""
    make_spec = partial(
        KVCacheSpec, has_kernel=why_no_kernel(layer) is None, cpu_declined=why_no_cpu_kernel(layer)
    )
    if layer.pool.paged:
        _, window, keep = layer.pool
        bits = layer.quantization.bits if layer.quantization else None
        kind: CacheKind = "sliding" if window else "full"
        yield make_spec(kind, 1, layer.token_bytes, window, keep, bits)
    elif type(filled) is ArraysCache:
        for index, array in enumerate(filled.cache):
            if array is not None:
                is_conv = array.ndim == 3 and (index == 0 or array.shape[1] <= 8)
                kind = "conv" if is_conv else "recurrent"
                update_bytes = _update_bytes(layer, is_conv, array.nbytes)
                yield make_spec(kind, 1, array.nbytes, update_bytes=update_bytes)
    elif getattr(filled, "keys", None) is not None:
        token_bytes = sum(array.nbytes // array.shape[-2] for array in caches.arrays_of(filled))
        window = getattr(filled, "max_size", 0)
        if isinstance(filled, ChunkedKVCache):  # it is trimmed only before each pass
            window = filled.chunk_size + 1
        yield KVCacheSpec("sliding" if window else "full", 1, token_bytes, window, opaque=True)


def _update_bytes(layer: LayerCacheSpec, is_conv: bool, state_bytes: int) -> int:
    """Return what one token adds to a part of a layer's state, or 0 if it cannot be taken back."""
    if not (recurrence := layer.recurrence):
        return state_bytes if layer.can_defer else 0  # its own code makes a whole new state
    scan_bytes = recurrence.scan_update_bytes
    return recurrence.update_bytes - scan_bytes if is_conv else scan_bytes


def _is_custom(cache: Any) -> bool:
    """Return whether a cache is of a model's own class, whose contents are unknown."""
    return not hasattr(cache, "keys") and type(cache) is not ArraysCache


def _measure_custom_caches(model: nn.Module) -> dict[int, list[KVCacheSpec]]:
    """Size custom caches by their `nbytes` after one page of tokens and after two.

    The slope of that line is the size per token, and its intercept is the fixed size.
    """
    state = make_prompt_cache(model)
    sizes = []
    custom = {
        index: cache for index, cache in enumerate(caches.flatten(state)) if _is_custom(cache)
    }
    for _ in range(2):
        model(mx.zeros((1, PAGE_TOKENS), mx.int32), cache=state)
        sizes.append([cache.nbytes for cache in custom.values()])
    return {
        index: [
            KVCacheSpec("full", 1, -(-(second_bytes - first_bytes) // PAGE_TOKENS), opaque=True),
            KVCacheSpec("recurrent", 1, max(2 * first_bytes - second_bytes, 0)),
        ]
        for index, first_bytes, second_bytes in zip(custom, *sizes, strict=True)
    }
