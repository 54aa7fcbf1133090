"""List where a model loses batching or a kernel, with the reasons that `launch explain` shows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from launcher.engine.backends.registry import why_no_kernel
from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.memory.model_spec import SlowPath


def find_slow_paths(cache_layout: CacheLayout) -> tuple[SlowPath, ...]:
    """Return one entry for each loss and reason, with the number of layers that it affects."""
    slow_paths = []
    if reason := cache_layout.fallback_reason:
        num_layers = len(cache_layout.layers)
        if cache_layout.batches:
            slow_paths.append(SlowPath("batched prefill", reason, num_layers))
        else:
            slow_paths.append(SlowPath("batching", reason, num_layers))
    counts = Counter(path for layer in cache_layout.layers for path in _slow_paths_of(layer))
    slow_paths += [replace(path, num_layers=count) for path, count in counts.items()]
    eager_layers = list(filter(why_no_kernel, cache_layout.layers))
    has_kernels = len(eager_layers) < len(cache_layout.layers)
    if has_kernels and not all(layer.can_defer for layer in eager_layers):
        reason = "a graph cannot be cut around the layers that have no kernel"
        slow_paths.append(SlowPath("replayed step", reason, len(cache_layout.layers)))
    return tuple(slow_paths)


def _slow_paths_of(layer: LayerCacheSpec) -> Iterator[SlowPath]:
    kernel_reason = why_no_kernel(layer)
    dry_run_reason = layer.fallback_reason
    if layer.kind == "latent" and dry_run_reason:
        yield SlowPath("batched attention", dry_run_reason, avoided_by_kernel=not kernel_reason)
    elif kernel_reason and dry_run_reason:
        kernel_reason += f" ({dry_run_reason})"
    if kernel_reason:
        yield SlowPath("kernel", kernel_reason)
