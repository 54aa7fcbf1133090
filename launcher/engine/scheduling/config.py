"""The settings that scheduling obeys."""

from dataclasses import dataclass

from launcher.settings.schema import BatchSettings, MemorySettings, Settings


@dataclass(frozen=True)
class SchedulerConfig:
    batch: BatchSettings
    memory: MemorySettings
    prompt_cache_bytes: int
    buffer_bytes: int
    draft_tokens: int
    lookup_tokens: int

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
