"""The prompt cache on disk in a plan: where it can work, and the memory that it takes."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from launcher.memory.model_spec import RECURRENT_STATE, KVCacheGroup, ModelSpec
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import MIB, format_size

BLOCKS_IN_FLIGHT = 2  # with the threads that read and write
_BLOCKS_IN_HAND = 2  # one that the device gives or takes: as arrays, and as one run of bytes
_THREADS_BYTES = 4 * MIB
_DISK, _DIR = "prompt_cache.disk", "prompt_cache.dir"


def block_bytes(shape: ModelSpec) -> dict[KVCacheGroup, int]:
    return shape.page_bytes | ({RECURRENT_STATE: shape.slot_bytes(0, 0)} if shape.has_slots else {})


def transfer_bytes(shape: ModelSpec) -> int:
    largest = max(block_bytes(shape).values(), default=0)
    return (BLOCKS_IN_FLIGHT + _BLOCKS_IN_HAND) * largest + _THREADS_BYTES


def for_model(merged: ResolvedSettings, shape: ModelSpec) -> tuple[ResolvedSettings, list[str]]:
    settings, least = merged.settings.prompt_cache, sum(block_bytes(shape).values())
    if not settings.disk:
        unused = f"{merged.name(_DIR)} has no effect without --prompt-cache-disk."
        return merged, [unused] if settings.dir and not merged.set_by_user(_DISK) else []
    if not settings.enabled or (merged.set_by_user("prompt_cache.limit") and not settings.limit):
        reason = "the prompt cache is off"
    elif not shape.batches:
        reason = f"{shape.model_type} keeps a cache that is not held in blocks"
    elif settings.disk <= least:
        reason = f"the shortest entry takes over {format_size(least)}"
    else:
        return merged, []
    return merged.derive(_DISK, 0, reason), [f"{merged.name(_DISK)} has no effect: {reason}."]


def unequal_limits(models: Mapping[str, ResolvedSettings]) -> list[str]:
    """A warning for each folder that several models would keep to different limits."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for name, merged in models.items():
        if limit := merged[_DISK].value:
            folders[merged[_DIR].value][name] = limit
    return [
        f"{' and '.join(limits)} keep their prompt caches in {folder}, so the least of their "
        f"limits, {format_size(min(limits.values()))}, removes the others' entries too. Give them "
        f"one {_DISK}, or each a {_DIR}."
        for folder, limits in folders.items()
        if len(set(limits.values())) > 1
    ]


def with_folder(merged: ResolvedSettings, cache_folder: Path) -> ResolvedSettings:
    if merged[_DISK].value and not merged[_DIR].value:
        return merged.derive(_DIR, str(cache_folder), "the user's cache folder")
    return merged
