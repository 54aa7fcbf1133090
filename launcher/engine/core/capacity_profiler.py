"""What a loaded model really takes: the room that it leaves, and its activations."""

import gc
import math
from collections.abc import Callable

import mlx.core as mx

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.executor import Executor
from launcher.engine.core.graph_capture import capture_graphs
from launcher.engine.core.memory_profiler import profile_run
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.memory_monitor import MemoryMonitor
from launcher.hardware.gauge import Reading
from launcher.ipc.heap import trim_heap
from launcher.memory.costs import Costs
from launcher.planning import ledger
from launcher.settings.sizes import MIB

_DRIFT_BYTES = 16 * MIB  # the runtime's own memory grows a little once requests arrive
_SLOW_PROBE_SECONDS = 0.5
_ROUNDING_BYTES = MIB  # pages and small tables; the fixed part of the activations covers them


class CapacityProfiler:
    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        read: Callable[[], Reading],
        known: Costs | None = None,
        overhead_bytes: int | None = None,
    ) -> None:
        """Probes the activations unless they are `known`, and prepares the replayed passes."""
        self.config, self.executor, self.memory_monitor = (
            config,
            executor,
            MemoryMonitor.of(config, read),
        )
        self.measured: dict[str, int] = {}  # by the name of a ledger line
        self._costs, self._overhead_bytes = known or config.estimate.costs, overhead_bytes
        if not known:
            self._probe()
        if executor.runner.graph_runner:
            self._rehearse(self.determine_capacity())

    def determine_capacity(self) -> Capacity:
        """The plan's room, less whatever the runtime and the weights take above their estimates."""
        fit = self.config.estimate
        gc.unfreeze()
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        sync_device()
        trim_heap()
        weights = self.executor.allocator.weights_bytes = mx.get_active_memory()
        others = fit.model_spec.adapter_bytes + (
            fit.draft.model_spec.weights_bytes if fit.draft else 0
        )
        self.measured[ledger.WEIGHTS] = weights - others
        extra = weights - fit.weights_bytes
        if (overhead := self.memory_monitor.check(weights, weights).overhead_bytes) is not None:
            overhead = self._overhead_bytes or overhead - fit.link_bytes
            self.measured[ledger.OVERHEAD] = overhead
            extra += overhead + _DRIFT_BYTES - fit.overhead_bytes
        room = Capacity.of(self.config, self._costs, extra if extra > _ROUNDING_BYTES else 0)
        room.check_holds(fit.short_context)
        return room

    def _probe(self) -> None:
        config, room_bytes = self.config, self.determine_capacity().available_bytes
        step = config.settings.batch.prefill_step
        self.executor.allocator.allow(0, room_bytes)
        # A first pass that compiles its kernels is slow, and says nothing of the next.
        slow = math.inf if config.hardware.backend.compiles_kernels else _SLOW_PROBE_SECONDS
        if probed := profile_run(self.executor.runner, self._costs, room_bytes, step, slow):
            self.measured[ledger.ACTIVATIONS] = probed.working_bytes(config.ledger_context, step)
            self._costs = self._costs.at_least(probed)

    def _rehearse(self, room: Capacity) -> None:
        executor, settings = self.executor, self.config.settings
        parallel, speculator = settings.batch.parallel, executor.draft_proposer
        executor.allocator.allow(0, room.available_bytes)
        drafted = settings.model.draft_tokens if settings.model.draft else 0
        guesses = max(drafted, settings.model.lookup_tokens)
        capture_graphs(executor.runner, room.costs, room.available_bytes, parallel, 1 + guesses)
        if speculator and room.draft:
            capture_graphs(
                speculator.runner, room.draft, room.available_bytes, parallel, 2 + drafted
            )
