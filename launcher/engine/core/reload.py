"""Load a model again, and take over what an earlier engine of the same plan checked and measured.

The files, the settings and the machine are the same. So a reload skips the kernel check, the
profiling and the warm-up, and captures each graph only when a request first needs it. The earlier
engine held all of those graphs, so its capacity leaves room for them.
"""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.registry import backends_for
from launcher.engine.core import startup
from launcher.engine.core.allocator import Allocator
from launcher.engine.core.capacity_profiler import CapacityProfiler
from launcher.engine.core.engine import Engine
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.one_bit import convert_one_bit_on_cpu
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.messages import Start
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.blocks import BlockManager
from launcher.hardware.gauge import Reading
from launcher.memory.costs import Costs
from launcher.planning import ledger
from launcher.settings.schema import FastPathSettings


def reload_engine(start: Start, read_memory: Callable[[], Reading]) -> tuple[Engine, EngineInfo]:
    """Return a ready engine that `start.earlier` describes too. That must have had no warnings."""
    config = start.config
    folders = start.folders
    earlier = start.earlier
    assert earlier and start.vocabulary
    attach_disk_cache = startup.disk_cache_attacher(config, folders[0])
    allocator = Allocator(config)
    convert_one_bit_on_cpu()
    runner, drafter = startup.load_runners(config, folders, read_memory, _make_unchecked_runner)
    for model_runner in (runner, drafter):
        if model_runner and model_runner.graph_runner:
            model_runner.graph_runner.capture_lazily()
    executor = startup.make_executor(config, runner, drafter, allocator)
    profiler = CapacityProfiler(
        config, executor, read_memory, earlier.capacity.costs, earlier.measured.get(ledger.OVERHEAD)
    )
    engine, _ = startup.finish_engine(
        profiler,
        lambda _: startup.build_local_engine(profiler, earlier.capacity),
        needs_warmup=False,
        warnings=(),
    )
    # The earlier figure includes the arrays that graphs and kernels keep once they have run.
    missing_bytes = earlier.measured[ledger.WEIGHTS] - profiler.measured[ledger.WEIGHTS]
    allocator.weights_bytes += max(missing_bytes, 0)
    attach_disk_cache(config, engine)
    engine.use_vocabulary(start.vocabulary, lazily=True)
    return engine, earlier


def _make_unchecked_runner(
    model: nn.Module,
    cache_layout: CacheLayout,
    fast: FastPathSettings,
    costs: Costs,
    available_bytes: int,
) -> ModelRunner:
    """Make the model's runner.

    A model that will be traced first runs one plain token, as it would in the kernel check. A layer
    may keep an array from its first call, and that must not be a tracer.
    """
    runner = ModelRunner(model, cache_layout, backends_for(fast, available_bytes))
    if graph_runner := runner.graph_runner:
        runner.graph_runner = None
        blocks = BlockManager(costs.model_spec)
        block_table = blocks.extend(blocks.empty, 1, 1, 1)
        runner.apply(blocks.take_changes())
        mx.eval(runner.forward([ScheduledSeq([0], 0, block_table, wants_logits=True)]))
        mx.synchronize()
        runner.reset()
        runner.graph_runner = graph_runner
    return runner
