"""From a Plan to a running engine: limit, load, measure, warm up."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from launcher.engine.backends.cuda.blocks import is_fused
from launcher.engine.execution.allocator import Allocator, settle
from launcher.engine.execution.engine import Engine
from launcher.engine.execution.executor import Runner
from launcher.engine.execution.probe import measure_costs
from launcher.engine.execution.process_setup import trim_heap
from launcher.engine.execution.speculation import Speculator
from launcher.engine.execution.warmup import warm_up
from launcher.engine.model import caches
from launcher.engine.model.loading import load_network
from launcher.engine.model.weights import dtype_of
from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.stats import Readback
from launcher.engine.scheduling.guard import Guard
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.hardware.gauge import Reading
from launcher.planning import ledger
from launcher.planning.costs import Costs
from launcher.planning.plan import Plan
from launcher.settings.sizes import MIB

_DRIFT_BYTES = 16 * MIB  # the runtime's own memory grows a little once requests arrive
_ROUNDING_BYTES = MIB  # pages and small tables; the fixed part of the activations covers them

log = logging.getLogger("launcher")


def start_engine(
    plan: Plan, folders: list[Path], read: Callable[[], Reading]
) -> tuple[Engine, Readback]:
    """`folders` hold the model and, if there is one, the draft. `read` measures the machine."""
    return _start(plan, _load(plan, folders, read), read)


def restart_engine(
    engine: Engine, plan: Plan, read: Callable[[], Reading]
) -> tuple[Engine, Readback]:
    """An engine for a plan that differs only in batching and cache limits, on the same weights."""
    runner = engine.runner
    runner.reset()
    runner.allocator = Allocator(plan)
    return _start(plan, runner, read, engine.scheduler.room.costs)


def _start(
    plan: Plan, runner: Runner, read: Callable[[], Reading], known: Costs | None = None
) -> tuple[Engine, Readback]:
    fit, settings, allocator = plan.fit, plan.settings, runner.allocator
    guard, step = Guard(plan, read), settings.batch.prefill_step
    measured: dict[str, int] = {}

    def measure_room(costs: Costs) -> Room:
        """The plan's room, less whatever the runtime and the weights take above their estimates."""
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        settle()
        trim_heap()
        weights = allocator.weights_bytes = mx.get_active_memory()
        measured[ledger.WEIGHTS] = weights - (fit.draft.shape.weights_bytes if fit.draft else 0)
        extra = weights - fit.weights_bytes
        if overhead := guard.check(weights, weights).overhead_bytes:
            measured[ledger.OVERHEAD] = overhead
            extra += overhead + _DRIFT_BYTES - fit.overhead_bytes
        extra = extra if extra > _ROUNDING_BYTES else 0
        room = Room.of(fit, plan.budget, costs, extra)
        room.check_holds(fit.short_context)
        return room

    def build(room: Room) -> Engine:
        return Engine(Scheduler(settings, room), runner, guard, bool(settings.fast.overlap))

    costs = known or fit.costs
    if not known:
        room_bytes = measure_room(costs).bytes
        allocator.allow(0, room_bytes)
        if probed := measure_costs(runner.network, costs, room_bytes, step):
            context = plan.model.context if plan.model else fit.short_context
            measured[ledger.ACTIVATIONS] = probed.working_bytes(context, step)
            costs = costs.at_least(probed)
        if plan.hardware.backend.compiles_kernels:
            warm_up(build(measure_room(costs)))
    engine = build(room := measure_room(costs))
    if room.context < fit.context_limit:
        log.warning("As measured at start-up, the longest context is %d tokens.", room.context)
    allocator.clears.clear()
    mx.reset_peak_memory()
    gc.freeze()  # a full collection over the loaded libraries would stall every row
    return engine, Readback(room, _read_settings(engine), allocator.environment, measured)


def _load(plan: Plan, folders: list[Path], read: Callable[[], Reading]) -> Runner:
    fit, settings = plan.fit, plan.settings
    allocator = Allocator(plan)
    network = load_network(folders[0], fit.shape, settings, read, draft=False)
    speculator = None
    if fit.draft:
        draft = load_network(folders[1], fit.draft.shape, settings, read, draft=True)
        vocabs = fit.shape.vocab_size, fit.draft.shape.vocab_size
        speculator = Speculator(network, draft, *vocabs, settings.batch.mixed_prefill_step)
    return Runner(network, speculator, allocator, fit.shape.vocab_size)


def _read_settings(engine: Engine) -> dict[str, object]:
    """Each value from the object that uses it, not from the plan."""
    network, scheduler = engine.runner.network, engine.scheduler
    leaves = network.new_state().leaves
    bounded = [cache for cache in leaves if isinstance(cache, caches.BoundedKVCache)]
    values: dict[str, object] = {
        **engine.runner.allocator.applied,
        **{f"batch.{name}": value for name, value in scheduler.settings.batch},
        "prompt_cache.limit": scheduler.prompt_cache.limit_bytes,
        "kv.bits": next((cache.bits for cache in leaves if hasattr(cache, "bits")), None),
        "kv.max_size": bounded[0].max_size if bounded else None,
        "kv.max_context": scheduler.room.context,
        "model.dtype": dtype_of(network.model),
    }
    if scheduler.settings.fast.paged_attention is not None:
        values["fast.paged_attention"] = network.paged is not None
        values["fast.compiled_decode"] = network.replay is not None
        values["fast.fused_blocks"] = any(map(is_fused, network.model.layers))
    return values
