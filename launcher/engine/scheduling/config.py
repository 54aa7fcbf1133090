"""The scheduler's part of the settings."""

from dataclasses import dataclass

from launcher.settings.schema import BatchSettings, MemorySettings, Settings


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings that the scheduler reads."""

    batch: BatchSettings
    memory: MemorySettings
    prompt_cache_bytes: int  # the limit of the prompt cache in memory
    buffer_bytes: int  # the limit of MLX's cache of freed buffers
    draft_tokens: int  # the most that the draft model proposes for a sequence in one step
    lookup_tokens: int  # the same for n-gram lookup

    @classmethod
    def of(cls, settings: Settings) -> "SchedulerConfig":
        return cls(
            settings.batch,
            settings.memory,
            settings.prompt_cache.limit or 0,
            settings.allocator.cache_limit or 0,
            settings.model.draft_tokens,
            settings.model.lookup_tokens,
        )
