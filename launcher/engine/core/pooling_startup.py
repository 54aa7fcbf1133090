"""Start the engine of a pooling model: load it, check its fast paths, and measure its capacity."""

import gc
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx

from launcher.engine.backends.kernel_check import cpu_kernels, matmul, merged_linear, row_counts
from launcher.engine.backends.kernel_check.error_report import ErrorReport, attribute_failure
from launcher.engine.backends.registry import applied_cpu_settings, backends_for, tensor_reader
from launcher.engine.core.allocator import Allocator
from launcher.engine.core.capacity_meter import CapacityMeter
from launcher.engine.core.checked_load import load_checked
from launcher.engine.core.phases import phase
from launcher.engine.core.pooling_engine import PoolingEngine
from launcher.engine.model.loader import load_weights
from launcher.engine.model.page_cache import competes_with_gpu
from launcher.engine.model.pooling.pooler import TextBatch
from launcher.engine.model.pooling.registry import lazy_pooling_model
from launcher.engine.model.pooling.runner import PoolingRunner
from launcher.engine.model.weights import dtype_of
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.pooling_scheduler import BatchLimits, PoolingScheduler
from launcher.hardware.gauge import Reading
from launcher.memory.pooling_costs import PoolingCosts
from launcher.memory.pooling_spec import QUERY_BLOCK
from launcher.planning import ledger
from launcher.progress import progress

_CHECK_TOKENS = 16  # the smallest step, which fits in every plan
_PROFILE_LENGTH = 64
_PROFILE_TOKENS = 1024
_SAFETY_FACTOR = 1.25


def start_pooling_engine(
    config: EngineConfig,
    folder: Path,
    read_memory: Callable[[], Reading],
    overhead_bytes: int | None = None,
    earlier: EngineInfo | None = None,
) -> tuple[PoolingEngine, EngineInfo]:
    """Load the model, and return a ready engine with a description of what it runs with.

    After a restart, pass the `overhead_bytes` that the first engine measured. With the description
    of an `earlier` engine of the same plan, its capacity is taken over and nothing is warmed up.
    """
    allocator = Allocator(config)
    config, runner, warnings = load_checked(config, allocator, partial(_load, folder, read_memory))
    settings = config.settings
    if earlier:
        overhead_bytes = earlier.measured.get(ledger.OVERHEAD)
    meter = CapacityMeter(config, allocator, read_memory, overhead_bytes=overhead_bytes)
    capacity = meter.determine_capacity()
    limits = BatchLimits(
        max_texts=settings.batch.parallel,
        max_tokens=settings.batch.prefill_step,
        max_length=capacity.max_model_len,
        rounds_shapes=config.hardware.backend.compiles_kernels,
    )
    if earlier:
        capacity = earlier.capacity
    else:
        allocator.set_step_limits(0, capacity.available_bytes)
        _measure_and_warm_up(runner, meter, limits, capacity.available_bytes)
        capacity = meter.determine_capacity()
    costs = capacity.costs
    assert isinstance(costs, PoolingCosts)
    scheduler = PoolingScheduler(replace(limits, max_length=capacity.max_model_len))
    engine = PoolingEngine(
        scheduler, runner, allocator, meter.memory_monitor, capacity, costs, settings
    )
    allocator.clears.clear()
    mx.reset_peak_memory()
    gc.freeze()  # a full collection over the loaded libraries would stall every request
    weakref.finalize(engine, gc.unfreeze)  # or the weights could never be collected
    applied = _read_settings(engine)
    engine_info = EngineInfo(capacity, applied, allocator.environment, meter.measured, warnings)
    return engine, earlier or engine_info


def _load(folder: Path, read_memory: Callable[[], Reading], config: EngineConfig) -> PoolingRunner:
    """Load the model, and compare its fast paths with plain arithmetic, as for any model."""
    estimate = config.estimate
    model_spec = estimate.model_spec
    pooling_spec = model_spec.pooling
    assert pooling_spec
    fast = config.settings.fast
    model = load_weights(
        folder,
        model_spec,
        config.settings,
        read_memory,
        competes_with_gpu(config.hardware),
        tensor_reader(fast),
        build=lambda folder, shards, _: lazy_pooling_model(folder, shards, pooling_spec),
    )
    backbone = model.backbone
    original_classes = {id(module): type(module) for module in backbone.modules()}
    available_bytes = estimate.available_bytes(estimate.context_limit)
    backends = backends_for(fast, available_bytes)
    with attribute_failure(matmul.ALL) if fast.linear_kernels else nullcontext():
        runner = PoolingRunner(model, backends, bool(fast.overlap))
    report = ErrorReport()
    dtype = getattr(mx, model_spec.dtype)
    merged_linear.compare(backbone, dtype, report)
    if fast.cpu_kernels:
        cpu_kernels.compare(backbone, dtype, report)
        cpu_kernels.compare_dense_attention(dtype, report)
    if fast.linear_kernels:
        tokens = range(min(_CHECK_TOKENS, model_spec.context_limit))
        batch = [ScheduledSeq(tokens, 0, {})]
        with matmul.compare(backbone, original_classes, report, batch) as calls:
            mx.eval(backbone(mx.array(list(tokens))[None]))
        report.check()
        row_counts.check(
            calls.values(),
            lambda rows: estimate.costs.prefill_bytes([(rows, 0)]) <= available_bytes,
        )
    report.check()
    return runner


def _measure_and_warm_up(
    runner: PoolingRunner, meter: CapacityMeter, limits: BatchLimits, available_bytes: int
) -> None:
    """Raise the meter's costs to the measured ones where those are higher, and compile kernels."""
    costs = meter.costs
    assert isinstance(costs, PoolingCosts)
    with phase("profiling"):
        profiled = _profile(runner, costs, limits, available_bytes)
    context = meter.config.ledger_context
    meter.measured[ledger.ACTIVATIONS] = profiled.working_bytes(context, limits.max_tokens)
    costs = replace(costs, token_bytes=max(costs.token_bytes, profiled.token_bytes))
    meter.costs = costs
    if limits.rounds_shapes:
        with phase("warm-up"):
            _warm_up(runner, costs, limits, available_bytes)


def _dummy_batch(num_rows: int, length: int) -> TextBatch:
    """Return made-up texts of which one is padded, so that attention needs its mask."""
    texts = [range(length)] * (num_rows - 1) + [range(max(length - 1, 1))]
    tokens = [[token % 16 for token in text] for text in texts]
    return TextBatch.of(tokens, label_tokens=(0, 1), shape=(num_rows, length))


def _profile(
    runner: PoolingRunner, estimated: PoolingCosts, limits: BatchLimits, available_bytes: int
) -> PoolingCosts:
    """Run one step, and return the costs with the measured bytes for each token.

    Where attention should be fused, the texts are long, so that any scores would show.
    """
    length = QUERY_BLOCK if estimated.expects_fused_attention else _PROFILE_LENGTH
    length = min(length, limits.max_tokens, limits.max_length)
    num_rows = min(limits.max_tokens, _PROFILE_TOKENS) // length
    while num_rows > 1 and 2 * estimated.step_bytes(num_rows * length, length) > available_bytes:
        num_rows //= 2
    num_tokens = num_rows * length
    mx.synchronize()
    mx.reset_peak_memory()
    runner.forward(_dummy_batch(num_rows, length))
    mx.synchronize()
    peak_bytes = _SAFETY_FACTOR * (mx.get_peak_memory() - mx.get_active_memory())
    other_bytes = replace(estimated, token_bytes=0).step_bytes(num_tokens, length)
    return replace(estimated, token_bytes=max(int(peak_bytes - other_bytes) // num_tokens, 0))


def _warm_up(
    runner: PoolingRunner, costs: PoolingCosts, limits: BatchLimits, available_bytes: int
) -> None:
    """Run every shape of all but long texts, so that their kernels compile before serving."""
    shapes = limits.shapes(min(limits.max_length, QUERY_BLOCK))
    with progress("Warming up", len(shapes), unit="shape") as bar:
        for num_rows, length in shapes:
            if costs.step_bytes(num_rows * length, length) <= available_bytes:
                runner.forward(_dummy_batch(num_rows, length))
            bar.update()


def _read_settings(engine: PoolingEngine) -> dict[str, object]:
    """Return values by setting key, each from the object that uses it and not from the plan."""
    limits = engine.scheduler.limits
    model = engine.runner.model
    optimizations = engine.runner.optimizations()
    values: dict[str, object] = {
        **engine.allocator.applied,
        "batch.parallel": limits.max_texts,
        "batch.prefill_step": limits.max_tokens,
        "kv.max_context": limits.max_length,
        "model.dtype": dtype_of(model),
        "model.task": model.pooling_spec.task,
        "fast.fused_projections": "merged projections" in optimizations,
        **applied_cpu_settings(engine.settings.fast, "matmul kernels" in optimizations),
    }
    if engine.settings.fast.linear_kernels is not None:  # None on a platform without them
        values["fast.linear_kernels"] = "matmul kernels" in optimizations
    return values
