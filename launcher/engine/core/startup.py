"""Start an engine: set MLX's limits, load the weights, measure the capacity, and warm up."""

import gc
import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.kernel_check import check_head, make_checked_runner
from launcher.engine.backends.registry import prepare_tower, tensor_reader
from launcher.engine.core.allocator import Allocator
from launcher.engine.core.applied_settings import read_settings
from launcher.engine.core.capacity_profiler import CapacityProfiler
from launcher.engine.core.checked_load import load_checked
from launcher.engine.core.engine import Engine
from launcher.engine.core.executor import Executor
from launcher.engine.core.kv_serializer import CacheIdentity
from launcher.engine.core.local_engine import LocalEngine
from launcher.engine.core.phases import phase
from launcher.engine.core.warmup import warm_up
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.loader import load_part, load_tower, load_weights
from launcher.engine.model.multimodal.encoder import Encoder
from launcher.engine.model.page_cache import competes_with_gpu
from launcher.engine.model.runner import ModelRunner
from launcher.engine.model.unchanged import check_unchanged
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.engine.spec_decode.head_runner import BoundHead
from launcher.engine.spec_decode.heads.loader import load_head
from launcher.engine.spec_decode.proposer import Drafter
from launcher.engine.spec_decode.registry import make_head_runner, make_proposer
from launcher.hardware.gauge import Reading
from launcher.memory.costs import Costs

log = logging.getLogger("launcher")


def start_engine(
    config: EngineConfig,
    folders: list[Path],
    read_memory: Callable[[], Reading],
    overhead_bytes: int | None = None,
    *,
    use_disk: bool = True,
) -> tuple[Engine, EngineInfo]:
    """Load the model, and return a ready engine with a description of what it runs with.

    `folders` holds the model's folder and then, if `model.draft` is set, the folder that it names.

    After a restart, pass the `overhead_bytes` that the first engine measured: a new measurement
    would include the server's waiting requests. Turn `use_disk` off for synthetic prompts, which
    would evict a user's prompts from the disk cache.
    """
    attach_disk_cache = disk_cache_attacher(config, folders[0], use_disk)
    config, executor, warnings = load_executor(config, folders, read_memory)
    profiler = CapacityProfiler(config, executor, read_memory, overhead_bytes=overhead_bytes)
    needs_warmup = config.hardware.backend.compiles_kernels
    engine, engine_info = _finish_local_engine(profiler, needs_warmup, warnings)
    attach_disk_cache(config, engine)
    return engine, engine_info


def disk_cache_attacher(
    config: EngineConfig, folder: Path, use_disk: bool = True
) -> Callable[[EngineConfig, Engine], None]:
    """Identify the model's files before they load. Return what attaches their disk cache."""
    if not (use_disk and config.settings.prompt_cache.disk):
        return lambda *_: None
    identity = CacheIdentity(config, folder)
    return lambda loaded_config, engine: engine.scheduler.disk.attach(
        identity.storage(loaded_config, engine.executor.runner)
    )


def restart_engine(
    engine: Engine, config: EngineConfig, read_memory: Callable[[], Reading]
) -> tuple[Engine, EngineInfo]:
    """Start a new engine on the weights of `engine`. Only batching and cache limits may differ."""
    old_executor = engine.executor
    old_executor.reset()
    drafter = old_executor.proposer.runner
    executor = make_executor(config, old_executor.runner, drafter, Allocator(config))
    profiler = CapacityProfiler(config, executor, read_memory, engine.scheduler.capacity.costs)
    return _finish_local_engine(profiler, needs_warmup=False, warnings=())


def load_executor(
    config: EngineConfig, folders: list[Path], read_memory: Callable[[], Reading]
) -> tuple[EngineConfig, Executor, tuple[str, ...]]:
    """Load the models. If a fast path fails its start-up check, turn it off and load again.

    Return the config without the fast paths that failed, the executor, and a warning for each.
    """
    allocator = Allocator(config)
    config, (runner, drafter), warnings = load_checked(
        config, allocator, lambda config: load_runners(config, folders, read_memory)
    )
    return config, make_executor(config, runner, drafter, allocator), warnings


def finish_engine(
    profiler: CapacityProfiler,
    build: Callable[[Capacity], Engine],
    needs_warmup: bool,
    warnings: Sequence[str],
) -> tuple[Engine, EngineInfo]:
    """Warm up if needed, then measure the capacity and `build` the engine that will serve.

    The warm-up runs on a throwaway engine, so the final capacity counts the memory that it left.
    """
    config = profiler.config
    executor = profiler.executor
    allocator = executor.allocator
    graph_runner = executor.runner.graph_runner

    def build_fresh() -> Engine:
        executor.reset()  # a new scheduler numbers its blocks from the start
        return build(profiler.determine_capacity())

    if needs_warmup:
        with phase("warm-up"):
            warm_up(build_fresh())
    engine = build_fresh()
    capacity = engine.scheduler.capacity
    if capacity.max_model_len < config.estimate.context_limit:
        log.warning(
            "As measured at start-up, the longest context is %d tokens.", capacity.max_model_len
        )
    allocator.clears.clear()
    mx.reset_peak_memory()
    gc.freeze()  # a full collection over the loaded libraries would stall every sequence
    weakref.finalize(engine, gc.unfreeze)  # or the weights could never be collected
    settings = read_settings(engine, config.settings.fast)
    warnings = (
        *warnings,
        *(graph_runner.warnings if graph_runner else ()),
        *executor.proposer.warnings,
    )
    engine_info = EngineInfo(capacity, settings, allocator.environment, profiler.measured, warnings)
    return engine, engine_info


def load_runners(
    config: EngineConfig,
    folders: list[Path],
    read_memory: Callable[[], Reading],
    make_runner: Callable[..., ModelRunner] = make_checked_runner,
) -> tuple[ModelRunner, Drafter]:
    """Return a checked runner for the target model, and a runner for its draft model or head."""
    estimate = config.estimate
    settings = config.settings
    available_bytes = estimate.available_bytes(estimate.context_limit)
    drop_page_cache = competes_with_gpu(config.hardware)
    model_spec = estimate.model_spec
    how = settings, read_memory, drop_page_cache, tensor_reader(settings.fast)
    kv_options = settings.kv.bits, settings.kv.max_size

    def checked(model: nn.Module, cache_layout: CacheLayout, costs: Costs) -> ModelRunner:
        with phase("kernel set-up and check"):
            return make_runner(model, cache_layout, settings.fast, costs, available_bytes)

    if estimate.draft:
        # Check the draft's files now, and not after the target's weights have been loaded.
        check_unchanged(folders[1], estimate.draft.model_spec)
    with phase("loading"):
        head = load_head(folders[-1], model_spec, *how) if model_spec.draft_head else None
        if config.parallel:
            model, cache_layout = load_part(folders[0], model_spec, *how)
        else:
            model = load_weights(folders[0], model_spec, *how)
            cache_layout = infer_cache_layout(model, *kv_options)
    bound = None if head is None else BoundHead.of(head, model, *kv_options)
    runner = checked(model, bound.added_to(cache_layout) if bound else cache_layout, estimate.costs)
    if model_spec.vision:
        with phase("loading"):
            tower = load_tower(folders[0], model_spec, *how)
            prepare_tower(tower, settings.fast)
            runner.encoder = Encoder(tower, estimate.costs)
    if bound:
        head_runner = make_head_runner(runner, bound)
        check_head(partial(head_runner.run_once, model_spec), settings.fast)
        return runner, head_runner
    if not estimate.draft:
        return runner, None
    with phase("loading"):
        draft = load_weights(folders[1], estimate.draft.model_spec, *how)
    return runner, checked(draft, infer_cache_layout(draft, None, None), estimate.draft)


def make_executor(
    config: EngineConfig, runner: ModelRunner, drafter: Drafter, allocator: Allocator
) -> Executor:
    proposer = make_proposer(config, runner, drafter)
    return Executor(runner, proposer, allocator, config.estimate.model_spec.vocab_size)


def build_local_engine(profiler: CapacityProfiler, capacity: Capacity) -> Engine:
    """Build an engine that is not part of a cluster."""
    settings = profiler.config.settings
    scheduler = Scheduler(SchedulerConfig.of(settings), capacity)
    overlap = bool(settings.fast.overlap)
    return LocalEngine(scheduler, profiler.executor, profiler.memory_monitor, overlap)


def _finish_local_engine(
    profiler: CapacityProfiler, needs_warmup: bool, warnings: Sequence[str]
) -> tuple[Engine, EngineInfo]:
    return finish_engine(profiler, partial(build_local_engine, profiler), needs_warmup, warnings)
