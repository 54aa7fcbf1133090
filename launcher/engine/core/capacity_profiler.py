"""Profile a generating model's activations, and capture its graphs, before its capacity is set."""

import math
from collections.abc import Callable

from launcher.engine.core.capacity_meter import CapacityMeter
from launcher.engine.core.executor import Executor
from launcher.engine.core.graph_capture import capture_graphs
from launcher.engine.core.memory_profiler import profile_run
from launcher.engine.core.phases import phase
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.spec_decode.head_runner import HeadRunner
from launcher.hardware.gauge import Reading
from launcher.memory.costs import Costs
from launcher.planning import ledger

_SLOW_PROFILE_SECONDS = 0.5


class CapacityProfiler(CapacityMeter):
    """A `CapacityMeter` that also measures a generating model's activations and graphs."""

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        read_memory: Callable[[], Reading],
        known_costs: Costs | None = None,
        overhead_bytes: int | None = None,
    ) -> None:
        """Profile the activations, unless `known_costs` has them, and capture the graphs.

        `overhead_bytes` replaces the measurement of the runtime's overhead.
        """
        super().__init__(config, executor.allocator, read_memory, known_costs, overhead_bytes)
        self.executor = executor
        if not known_costs:
            with phase("profiling"):
                self._profile_activations()
        if executor.runner.graph_runner:
            with phase("graph capture"):
                self._capture_graphs(self.determine_capacity())

    def _profile_activations(self) -> None:
        """Raise the estimated activation costs to the measured ones, where those are higher."""
        config = self.config
        available_bytes = self.determine_capacity().available_bytes
        prefill_step = config.settings.batch.prefill_step
        self.executor.allocator.set_step_limits(0, available_bytes)
        # A pass that compiles its kernels is slow, and says nothing of how slow the next will be.
        compiles = config.hardware.backend.compiles_kernels
        slow_seconds = math.inf if compiles else _SLOW_PROFILE_SECONDS
        profiled = profile_run(
            self.executor.runner, self.costs, available_bytes, prefill_step, slow_seconds
        )
        if profiled:
            activation_bytes = profiled.text_only.working_bytes(config.ledger_context, prefill_step)
            self.measured[ledger.ACTIVATIONS] = activation_bytes
            self.costs = self.costs.at_least(profiled)

    def _capture_graphs(self, capacity: Capacity) -> None:
        """Capture the decode graphs of the target model and of its draft model or head."""
        executor = self.executor
        settings = self.config.settings
        max_num_seqs = settings.batch.parallel
        available_bytes = capacity.available_bytes
        executor.allocator.set_step_limits(0, available_bytes)
        drafter = executor.proposer.runner
        num_draft_tokens = settings.model.draft_tokens if drafter else 0
        # The target verifies a sequence's last token and its draft or n-gram tokens in one pass.
        num_verified = 1 + max(num_draft_tokens, settings.model.lookup_tokens)
        capture_graphs(executor.runner, capacity.costs, available_bytes, max_num_seqs, num_verified)
        if isinstance(drafter, HeadRunner):
            model_spec = capacity.costs.model_spec
            drafter.capture_graphs(model_spec, max_num_seqs, num_draft_tokens, num_verified)
        elif isinstance(drafter, ModelRunner) and capacity.draft:
            max_lag = 2 + num_draft_tokens  # the most that the draft catches up on in one pass
            capture_graphs(drafter, capacity.draft, available_bytes, max_num_seqs, max_lag)
