"""From a Plan to a running engine: limit, load, measure, warm up."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from launcher.engine import caches
from launcher.engine.engine import Engine
from launcher.engine.guard import Guard
from launcher.engine.limits import Allocator
from launcher.engine.loading import load_network
from launcher.engine.probe import measure_costs
from launcher.engine.room import Room
from launcher.engine.runner import Runner
from launcher.engine.scheduler import Scheduler
from launcher.engine.speculation import Speculator
from launcher.engine.startup import trim_heap
from launcher.engine.stats import Readback
from launcher.engine.warmup import warm_up
from launcher.engine.weights import dtype_of
from launcher.errors import DoesNotFit
from launcher.hardware.gauge import Reading
from launcher.planning import ledger
from launcher.planning.plan import Plan
from launcher.settings.sizes import MIB, format_size

_DRIFT_BYTES = 16 * MIB  # the runtime's own memory grows a little once requests arrive

log = logging.getLogger("launcher")


def start_engine(
    plan: Plan, folders: list[Path], read: Callable[[], Reading]
) -> tuple[Engine, Readback]:
    """`folders` hold the model and, if there is one, the draft. `read` measures the machine."""
    fit, settings = plan.fit, plan.settings
    runner, guard = _load(plan, folders, read), Guard(plan, read)
    allocator = runner.allocator

    def build(room: Room) -> Engine:
        if room.context < fit.short_context:
            raise DoesNotFit(
                f"As measured at start-up, {format_size(max(room.bytes, 0))} is left for requests "
                f"in the budget of {plan.budget}, and one request needs "
                f"{format_size(room.costs.request_bytes(fit.short_context, fit.min_chunk))}. "
                "Raise the budget."
            )
        return Engine(Scheduler(settings, room), runner, guard, bool(settings.fast.overlap))

    def measure_overhead() -> tuple[int, int]:
        """The runtime's own memory, and how far that and the weights pass their estimates."""
        gc.collect()
        mx.clear_cache()
        mx.synchronize()
        trim_heap()
        allocator.weights_bytes = mx.get_active_memory()
        overhead = guard.check(allocator.weights_bytes, allocator.weights_bytes).overhead_bytes
        actual = overhead + _DRIFT_BYTES + allocator.weights_bytes
        return overhead, max(actual - fit.overhead_bytes - fit.weights_bytes, 0)

    room = Room.of(fit, plan.budget, fit.costs, measure_overhead()[1])
    step = settings.batch.prefill_step
    allocator.allow(0, room.bytes)
    probed = measure_costs(runner.network, fit.costs, room.bytes, step)
    costs = fit.costs.at_least(probed or fit.costs)
    if plan.hardware.backend.compiles_kernels:
        warm_up(build(Room.of(fit, plan.budget, costs, measure_overhead()[1])))
    overhead, extra = measure_overhead()
    room = Room.of(fit, plan.budget, costs, extra)
    engine = build(room)
    if room.context < fit.context_limit:
        log.warning("As measured at start-up, the longest context is %d tokens.", room.context)
    measured = {ledger.OVERHEAD: overhead, ledger.WEIGHTS: allocator.weights_bytes}
    if fit.draft:
        measured[ledger.WEIGHTS] -= fit.draft.shape.weights_bytes
    if probed and plan.model:
        measured[ledger.ACTIVATIONS] = probed.working_bytes(plan.model.context, step)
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
    return values
