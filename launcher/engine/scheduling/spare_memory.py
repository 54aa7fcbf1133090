"""Dividing the memory that a step leaves between the prompt cache, MLX's buffers and padding."""

from dataclasses import dataclass

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.scheduler_output import SchedulerOutput
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.memory_accountant import MemoryAccountant, StepMemory
from launcher.engine.scheduling.padding import PaddingAllowance
from launcher.engine.scheduling.prompt_cache import RECENT_ENTRIES, PromptCache
from launcher.engine.scheduling.sequence import Sequence


@dataclass(frozen=True)
class SpareMemory:
    """Gives what the running sequences do not need to the caches, which only add speed."""

    config: SchedulerConfig
    capacity: Capacity
    blocks: BlockManager
    prompt_cache: PromptCache
    accountant: MemoryAccountant
    padding: PaddingAllowance

    def divide(
        self, running: list[Sequence], memory: StepMemory, loan_bytes: int
    ) -> SchedulerOutput:
        """Evict cache entries and allow padding, so that both fit beside the step's `memory`.

        `loan_bytes` is what the caches may hold beyond the capacity. Return a `SchedulerOutput` in
        which only the memory limits are set.
        """
        prompt_cache = self.prompt_cache
        accountant = self.accountant
        # A lone sequence may exceed the shared limit, but then nothing is left for the caches.
        limit_bytes = max(
            accountant.shared_limit_bytes, min(memory.bytes, accountant.solo_limit_bytes)
        )
        limit_bytes += loan_bytes
        # Trimming an entry may copy one layer of it.
        trim_bytes = prompt_cache.max_entry_length * self.capacity.costs.context_bytes
        working_bytes = max(memory.working_bytes, trim_bytes)
        spare_bytes = limit_bytes - memory.cache_bytes - working_bytes

        # Old entries rank below buffers and padding. Recent entries rank above both.
        wanted_bytes = self.config.buffer_bytes + self.padding.wanted_bytes(running)
        prompt_cache.evict(spare_bytes - wanted_bytes, num_spared=RECENT_ENTRIES)
        prompt_cache.evict(min(spare_bytes, prompt_cache.limit_bytes))
        spare_bytes -= prompt_cache.bytes
        buffer_bytes = min(self.config.buffer_bytes, max(spare_bytes, 0))
        spare_bytes -= buffer_bytes
        unused_kv_bytes = (self.capacity.kv_budget_bytes or limit_bytes) - memory.cache_bytes
        self.padding.allow(running, self.blocks.cached_bytes, min(spare_bytes, unused_kv_bytes))

        return SchedulerOutput(
            buffer_bytes=buffer_bytes,
            active_bytes=max(limit_bytes - buffer_bytes - working_bytes, 0),
            working_bytes=working_bytes,
        )
