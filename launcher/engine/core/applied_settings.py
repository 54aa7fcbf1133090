"""The settings as a started engine has them: each from the object that uses it, not the plan."""

from launcher.engine.core.engine import Engine
from launcher.engine.model.weights import dtype_of
from launcher.settings.schema import FastPathSettings


def read_settings(engine: Engine, fast: FastPathSettings) -> dict[str, object]:
    runner, scheduler = engine.executor.runner, engine.scheduler
    layers = runner.cache_layout.layers
    optimizations = runner.optimizations()
    values: dict[str, object] = {
        **engine.executor.allocator.applied,
        **{f"batch.{name}": value for name, value in scheduler.config.batch},
        "prompt_cache.limit": scheduler.prompt_cache.limit_bytes,
        "kv.bits": next((x.quantization.bits for x in layers if x.quantization), None),
        "kv.max_size": next((x.pool.window for x in layers if x.pool.keep), None),
        "kv.max_context": scheduler.capacity.max_model_len,
        "model.dtype": dtype_of(runner.model),
        "fast.fused_projections": "merged projections" in optimizations,
    }
    if fast.paged_attention is not None:
        values["fast.linear_kernels"] = "matmul kernels" in optimizations
        values["fast.paged_attention"] = any(store.uses_kernels for store in runner.stores)
        values["fast.compiled_decode"] = runner.graph_runner is not None
        values["fast.fused_blocks"] = runner.graph_runner is not None and runner.graph_runner.fuses
    return values
