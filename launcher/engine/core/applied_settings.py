"""Read back the settings that a started engine really runs with."""

from launcher.engine.backends.registry import applied_cpu_settings
from launcher.engine.core.engine import Engine
from launcher.engine.model.backend import choose_sampler
from launcher.engine.model.weights import dtype_of
from launcher.engine.sample.sampler import sample
from launcher.settings.schema import FastPathSettings


def read_settings(engine: Engine, fast: FastPathSettings) -> dict[str, object]:
    """Return values by setting key, each from the object that uses it and not from the plan."""
    runner = engine.executor.runner
    scheduler = engine.scheduler
    layers = runner.cache_layout.layers
    optimizations = runner.optimizations()
    kv_bits = (layer.quantization.bits for layer in layers if layer.quantization)
    kv_max_sizes = (layer.pool.window for layer in layers if layer.pool.keep)
    values: dict[str, object] = {
        **engine.executor.allocator.applied,
        **{f"batch.{name}": value for name, value in scheduler.config.batch},
        "prompt_cache.limit": scheduler.prompt_cache.limit_bytes,
        "kv.bits": next(kv_bits, None),
        "kv.max_size": next(kv_max_sizes, None),
        "kv.max_context": scheduler.capacity.max_model_len,
        "model.dtype": dtype_of(runner.model),
        "fast.fused_projections": "merged projections" in optimizations,
        **applied_cpu_settings(fast, "matmul kernels" in optimizations),
    }
    if fast.paged_attention is not None:  # None on a platform without these fast paths
        values["fast.linear_kernels"] = "matmul kernels" in optimizations
        values["fast.paged_attention"] = any(store.uses_kernels for store in runner.stores)
        values["fast.fused_sampling"] = choose_sampler(runner.backends) is not sample
        values["fast.compiled_decode"] = runner.graph_runner is not None
        values["fast.fused_blocks"] = runner.graph_runner is not None and runner.graph_runner.fuses
    return values
