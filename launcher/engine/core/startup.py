"""From a config to a running engine: limit, load, measure, warm up."""

import gc
import logging
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx

from launcher.engine.backends.kernel_check import make_checked_runner
from launcher.engine.backends.kernel_check.error_report import FastPathFailed
from launcher.engine.core.allocator import Allocator
from launcher.engine.core.applied_settings import read_settings
from launcher.engine.core.capacity_profiler import CapacityProfiler
from launcher.engine.core.engine import Engine
from launcher.engine.core.executor import Executor
from launcher.engine.core.kv_serializer import CacheIdentity
from launcher.engine.core.warmup import warm_up
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.loader import load_part, load_weights
from launcher.engine.model.page_cache import competes_with_gpu
from launcher.engine.model.runner import ModelRunner
from launcher.engine.model.unchanged import check_unchanged
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.engine.spec_decode.draft_proposer import DraftModelProposer
from launcher.hardware.gauge import Reading

_TURNED_OFF = "{key} is turned off: at start-up, {cause}. Please report this."

log = logging.getLogger("launcher")


def start_engine(
    config: EngineConfig,
    folders: list[Path],
    read: Callable[[], Reading],
    overhead_bytes: int | None = None,
    *,
    use_disk: bool = True,
) -> tuple[Engine, EngineInfo]:
    """`folders` hold the model and, if there is one, the draft. `read` measures the machine.

    `overhead_bytes` stands in for its measurement, which would now include waiting requests.
    Made-up prompts do not `use_disk`, where they would push out a user's.
    """
    persistence = (
        CacheIdentity(config, folders[0])
        if use_disk and config.settings.prompt_cache.disk
        else None
    )
    config, executor, warnings = load_executor(config, folders, read)
    calibration = CapacityProfiler(config, executor, read, overhead_bytes=overhead_bytes)
    engine, readback = _start(calibration, config.hardware.backend.compiles_kernels, warnings)
    if persistence:
        engine.scheduler.disk.attach(persistence.storage(config, executor.runner))
    return engine, readback


def restart_engine(
    engine: Engine, config: EngineConfig, read: Callable[[], Reading]
) -> tuple[Engine, EngineInfo]:
    """Start a new engine on the same weights. Only batching and cache limits may differ."""
    old = engine.executor
    old.reset()
    draft = old.draft_proposer.runner if old.draft_proposer else None
    executor = _make_executor(config, old.runner, draft, Allocator(config))
    return _start(
        CapacityProfiler(config, executor, read, engine.scheduler.capacity.costs), False, ()
    )


def load_executor(
    config: EngineConfig, folders: list[Path], read: Callable[[], Reading]
) -> tuple[EngineConfig, Executor, tuple[str, ...]]:
    """The config comes back without the fast paths that failed, with a warning for each."""
    allocator, warnings = Allocator(config), list[str]()
    while True:
        try:
            runners = _load(config, folders, read)
            break
        except FastPathFailed as failure:
            warnings.append(_TURNED_OFF.format(key=failure.key, cause=failure.cause))
            config = config.without_fast_path(failure.key, "it failed the comparison at start-up")
        log.warning("%s", warnings[-1])
        gc.collect()  # backends change a model for good, so it is dropped and read again
        allocator.clear("memory")
    draft = runners[1] if config.estimate.draft else None
    return config, _make_executor(config, runners[0], draft, allocator), tuple(warnings)


def finish_engine(
    calibration: CapacityProfiler,
    build: Callable[[Capacity], Engine],
    warm: bool,
    warnings: Sequence[str],
) -> tuple[Engine, EngineInfo]:
    config, executor = calibration.config, calibration.executor
    allocator, replay = executor.allocator, executor.runner.graph_runner

    def build_anew() -> Engine:
        executor.reset()  # a new scheduler numbers its blocks anew
        return build(calibration.determine_capacity())

    if warm:
        warm_up(build_anew())
    engine = build_anew()
    if (room := engine.scheduler.capacity).max_model_len < config.estimate.context_limit:
        log.warning(
            "As measured at start-up, the longest context is %d tokens.", room.max_model_len
        )
    allocator.clears.clear()
    mx.reset_peak_memory()
    gc.freeze()  # a full collection over the loaded libraries would stall every row
    weakref.finalize(engine, gc.unfreeze)  # or the weights could never be collected
    values = read_settings(engine, config.settings.fast)
    warnings = (*warnings, *(replay.warnings if replay else ()))
    return engine, EngineInfo(room, values, allocator.environment, calibration.measured, warnings)


def _load(
    config: EngineConfig, folders: list[Path], read: Callable[[], Reading]
) -> list[ModelRunner]:
    fit, settings, runners = config.estimate, config.settings, []
    room_bytes = fit.room_bytes(fit.context_limit)
    drop_page_cache = competes_with_gpu(config.hardware)
    if fit.draft:  # now, and not after the model's weights have been read
        check_unchanged(folders[1], fit.draft.model_spec)
    for folder, costs in zip(folders, filter(None, (fit.costs, fit.draft)), strict=True):
        if config.parallel and costs is fit.costs:
            model, structure = load_part(folder, costs.model_spec, settings, read, drop_page_cache)
        else:
            model = load_weights(folder, costs.model_spec, settings, read, drop_page_cache)
            kv = (settings.kv.bits, settings.kv.max_size) if costs is fit.costs else (None, None)
            structure = infer_cache_layout(model, *kv)
        runners.append(make_checked_runner(model, structure, settings.fast, costs, room_bytes))
    return runners


def _make_executor(
    config: EngineConfig, runner: ModelRunner, draft: ModelRunner | None, allocator: Allocator
) -> Executor:
    fit, speculator = config.estimate, None
    if draft and fit.draft:
        chunk = config.settings.batch.mixed_prefill_step
        speculator = DraftModelProposer(
            draft, fit.draft.model_spec, fit.model_spec.vocab_size, chunk
        )
    return Executor(runner, speculator, allocator, fit.model_spec.vocab_size)


def _start(
    calibration: CapacityProfiler, warm: bool, warnings: Sequence[str]
) -> tuple[Engine, EngineInfo]:
    settings, executor = calibration.config.settings, calibration.executor

    def build(room: Capacity) -> Engine:
        scheduler = Scheduler(SchedulerConfig.of(settings), room)
        return Engine(scheduler, executor, calibration.memory_monitor, bool(settings.fast.overlap))

    return finish_engine(calibration, build, warm, warnings)
