"""From a Plan to a running engine: limit, load, measure, warm up."""

import gc
import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from launcher.engine.execution.allocator import Allocator, settle
from launcher.engine.execution.comparison import compared_runner
from launcher.engine.execution.comparison.tally import FastPathFailed
from launcher.engine.execution.engine import Engine
from launcher.engine.execution.executor import Executor
from launcher.engine.execution.persistence import Persistence
from launcher.engine.execution.probe import measure_costs
from launcher.engine.execution.process_setup import trim_heap
from launcher.engine.execution.readback import read_settings
from launcher.engine.execution.rehearsal import rehearse
from launcher.engine.execution.speculation import Speculator
from launcher.engine.execution.warmup import warm_up
from launcher.engine.model.examine import examine
from launcher.engine.model.loading import load_weights
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.stats import Readback
from launcher.engine.scheduling.guard import Guard
from launcher.engine.scheduling.limits import Limits
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.hardware.gauge import Reading
from launcher.planning import ledger
from launcher.planning.costs import Costs
from launcher.planning.plan import Plan
from launcher.settings.sizes import MIB

_DRIFT_BYTES = 16 * MIB  # the runtime's own memory grows a little once requests arrive
_SLOW_PROBE_SECONDS = 0.5
_ROUNDING_BYTES = MIB  # pages and small tables; the fixed part of the activations covers them
_TURNED_OFF = "{key} is turned off: at start-up, {cause}. Please report this."

log = logging.getLogger("launcher")


def start_engine(
    plan: Plan,
    folders: list[Path],
    read: Callable[[], Reading],
    overhead_bytes: int | None = None,
    *,
    use_disk: bool = True,
) -> tuple[Engine, Readback]:
    """`folders` hold the model and, if there is one, the draft. `read` measures the machine.

    `overhead_bytes` stands in for its measurement, which would now include waiting requests.
    Made-up prompts do not `use_disk`, where they would push out a user's.
    """
    allocator, warnings = Allocator(plan), list[str]()
    persistence = (
        Persistence(plan, folders[0]) if use_disk and plan.settings.prompt_cache.disk else None
    )
    while True:
        try:
            runners = _load(plan, folders, read)
            break
        except FastPathFailed as failure:
            warnings.append(_TURNED_OFF.format(key=failure.key, cause=failure.cause))
            plan = plan.without(failure.key, "it failed the comparison at start-up")
        log.warning("%s", warnings[-1])
        gc.collect()  # backends change a model for good, so it is dropped and read again
        allocator.clear("memory")
    draft = runners[1] if plan.fit.draft else None
    executor = _make_executor(plan, runners[0], draft, allocator)
    engine, readback = _start(plan, executor, read, overhead_bytes=overhead_bytes)
    if persistence:
        engine.scheduler.disk.attach(persistence.storage(plan, runners[0]))
    return engine, replace(readback, warnings=(*warnings, *readback.warnings))


def restart_engine(
    engine: Engine, plan: Plan, read: Callable[[], Reading]
) -> tuple[Engine, Readback]:
    """An engine for a plan that differs only in batching and cache limits, on the same weights."""
    old = engine.executor
    old.reset()
    draft = old.speculator.runner if old.speculator else None
    executor = _make_executor(plan, old.runner, draft, Allocator(plan))
    return _start(plan, executor, read, engine.scheduler.room.costs)


def _load(plan: Plan, folders: list[Path], read: Callable[[], Reading]) -> list[ModelRunner]:
    fit, settings, runners = plan.fit, plan.settings, []
    room_bytes = fit.room_bytes(fit.context_limit)
    for folder, costs in zip(folders, filter(None, (fit.costs, fit.draft)), strict=True):
        model = load_weights(folder, costs.shape, settings, read)
        kv = (settings.kv.bits, settings.kv.max_size) if costs is fit.costs else (None, None)
        runners.append(
            compared_runner(model, examine(model, *kv), settings.fast, costs, room_bytes)
        )
    return runners


def _make_executor(
    plan: Plan, runner: ModelRunner, draft: ModelRunner | None, allocator: Allocator
) -> Executor:
    fit, speculator = plan.fit, None
    if draft and fit.draft:
        chunk = plan.settings.batch.mixed_prefill_step
        speculator = Speculator(draft, fit.draft.shape, fit.shape.vocab_size, chunk)
    return Executor(runner, speculator, allocator, fit.shape.vocab_size)


def _rehearse(plan: Plan, executor: Executor, room: Room) -> None:
    speculator, settings = executor.speculator, plan.settings
    executor.allocator.allow(0, room.bytes)
    drafted = settings.model.draft_tokens if speculator else 0
    guesses = max(drafted, settings.model.lookup_tokens)
    rehearse(executor.runner, room.costs, room.bytes, settings.batch.parallel, 1 + guesses)
    if speculator and room.draft:
        rehearse(speculator.runner, room.draft, room.bytes, settings.batch.parallel, 2 + drafted)


def _start(
    plan: Plan,
    executor: Executor,
    read: Callable[[], Reading],
    known: Costs | None = None,
    overhead_bytes: int | None = None,
) -> tuple[Engine, Readback]:
    fit, settings, allocator = plan.fit, plan.settings, executor.allocator
    guard, step = Guard.of(plan, read), settings.batch.prefill_step
    measured: dict[str, int] = {}

    def measure_room(costs: Costs) -> Room:
        """The plan's room, less whatever the runtime and the weights take above their estimates."""
        gc.unfreeze()
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        settle()
        trim_heap()
        weights = allocator.weights_bytes = mx.get_active_memory()
        others = fit.shape.adapter_bytes + (fit.draft.shape.weights_bytes if fit.draft else 0)
        measured[ledger.WEIGHTS] = weights - others
        extra = weights - fit.weights_bytes
        if overhead := overhead_bytes or guard.check(weights, weights).overhead_bytes:
            measured[ledger.OVERHEAD] = overhead
            extra += overhead + _DRIFT_BYTES - fit.overhead_bytes
        extra = extra if extra > _ROUNDING_BYTES else 0
        room = Room.of(plan, costs, extra)
        room.check_holds(fit.short_context)
        return room

    def build(room: Room) -> Engine:
        executor.reset()  # a new scheduler numbers its blocks anew
        return Engine(
            Scheduler(Limits.of(settings), room), executor, guard, bool(settings.fast.overlap)
        )

    costs = known or fit.costs
    if not known:
        room_bytes = measure_room(costs).bytes
        allocator.allow(0, room_bytes)
        # A first pass that compiles its kernels is slow, and says nothing of the next.
        slow = math.inf if plan.hardware.backend.compiles_kernels else _SLOW_PROBE_SECONDS
        if probed := measure_costs(executor.runner, costs, room_bytes, step, slow):
            context = plan.model.context if plan.model else fit.short_context
            measured[ledger.ACTIVATIONS] = probed.working_bytes(context, step)
            costs = costs.at_least(probed)
    if executor.runner.replay:
        _rehearse(plan, executor, measure_room(costs))
    if not known and plan.hardware.backend.compiles_kernels:
        warm_up(build(measure_room(costs)))
    engine = build(room := measure_room(costs))
    if room.context < fit.context_limit:
        log.warning("As measured at start-up, the longest context is %d tokens.", room.context)
    allocator.clears.clear()
    mx.reset_peak_memory()
    gc.freeze()  # a full collection over the loaded libraries would stall every row
    weakref.finalize(engine, gc.unfreeze)  # or the weights could never be collected
    values, replay = read_settings(engine, settings.fast), executor.runner.replay
    warnings = tuple(replay.warnings if replay else ())
    return engine, Readback(room, values, allocator.environment, measured, warnings)
