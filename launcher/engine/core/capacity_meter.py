"""Measure a loaded model's memory use, to find the capacity that is left for requests."""

import gc
from collections.abc import Callable

import mlx.core as mx

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.allocator import Allocator
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.memory_monitor import MemoryMonitor
from launcher.hardware.gauge import Reading
from launcher.ipc.heap import trim_heap
from launcher.memory.costs import Costs
from launcher.planning import ledger
from launcher.settings.sizes import MIB

_DRIFT_BYTES = 16 * MIB  # the runtime's own memory grows a little once requests arrive
# An excess up to this size is page rounding and small tables, which the fixed part of the
# activation estimate covers.
_ROUNDING_BYTES = MIB


class CapacityMeter:
    """Corrects the plan's memory estimates with measurements of the loaded model."""

    def __init__(
        self,
        config: EngineConfig,
        allocator: Allocator,
        read_memory: Callable[[], Reading],
        known_costs: Costs | None = None,
        overhead_bytes: int | None = None,
    ) -> None:
        """`overhead_bytes` replaces the measurement of the runtime's overhead."""
        self.config = config
        self.costs = known_costs or config.estimate.costs
        self.memory_monitor = MemoryMonitor.of(config, read_memory)
        self.measured: dict[str, int] = {}  # bytes, by the name of a ledger line
        self._allocator = allocator
        self._overhead_bytes = overhead_bytes

    def determine_capacity(self) -> Capacity:
        """Return the planned capacity, less what the weights and runtime take above the estimates.

        No sequence may hold any state, since all of MLX's active memory counts as weights.
        """
        estimate = self.config.estimate
        gc.unfreeze()
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        sync_device()
        trim_heap()

        weights_bytes = mx.get_active_memory()
        self._allocator.weights_bytes = weights_bytes
        parts_bytes = (
            estimate.model_spec.adapter_bytes + estimate.drafter_bytes + estimate.tower_bytes
        )
        self.measured[ledger.WEIGHTS] = weights_bytes - parts_bytes
        excess_bytes = weights_bytes - estimate.weights_bytes

        overhead_bytes = self.memory_monitor.check(weights_bytes, weights_bytes).overhead_bytes
        if overhead_bytes is not None:
            overhead_bytes = self._overhead_bytes or overhead_bytes - estimate.link_bytes
            self.measured[ledger.OVERHEAD] = overhead_bytes
            excess_bytes += overhead_bytes + _DRIFT_BYTES - estimate.overhead_bytes

        if excess_bytes <= _ROUNDING_BYTES:
            excess_bytes = 0
        capacity = Capacity.of(self.config, self.costs, excess_bytes)
        capacity.check_holds(estimate.short_context)
        return capacity
