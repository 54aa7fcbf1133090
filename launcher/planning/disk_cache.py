"""Plan the prompt cache on disk: whether it can work, and how much memory it takes."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from launcher.memory.model_spec import RECURRENT_STATE, KVCacheGroup, ModelSpec
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import MIB, format_size

BLOCKS_IN_FLIGHT = 3  # the buffers of a restore; a write has one, and its arrays beside it
_STAGING_BLOCKS = 1  # a block's arrays, on their way between a buffer and a store
_THREADS_BYTES = 4 * MIB
_DISK = "prompt_cache.disk"
_DIR = "prompt_cache.dir"


def block_bytes(model_spec: ModelSpec) -> dict[KVCacheGroup, int]:
    """Return the size of one block in each KV cache group."""
    slots = {RECURRENT_STATE: model_spec.slot_bytes(0, 0)} if model_spec.has_slots else {}
    return model_spec.page_bytes | slots


def transfer_bytes(model_spec: ModelSpec) -> int:
    """Return the memory for the blocks in transit, and for the threads that move them."""
    largest_bytes = max(block_bytes(model_spec).values(), default=0)
    return (BLOCKS_IN_FLIGHT + _STAGING_BLOCKS) * largest_bytes + _THREADS_BYTES


def for_model(
    resolved: ResolvedSettings, model_spec: ModelSpec
) -> tuple[ResolvedSettings, list[str]]:
    """Turn the disk cache off where it cannot work. Return the settings and any warning."""
    settings = resolved.settings.prompt_cache
    min_entry_bytes = sum(block_bytes(model_spec).values())
    if not settings.disk:
        unused = f"{resolved.name(_DIR)} has no effect without --prompt-cache-disk."
        return resolved, [unused] if settings.dir and not resolved.set_by_user(_DISK) else []
    if not settings.enabled or (resolved.set_by_user("prompt_cache.limit") and not settings.limit):
        reason = "the prompt cache is off"
    elif not model_spec.batches:
        reason = f"{model_spec.model_type} keeps a cache that is not held in blocks"
    elif settings.disk <= min_entry_bytes:
        reason = f"the shortest entry takes over {format_size(min_entry_bytes)}"
    else:
        return resolved, []
    return resolved.derive(_DISK, 0, reason), [f"{resolved.name(_DISK)} has no effect: {reason}."]


def unequal_limit_warnings(models: Mapping[str, ResolvedSettings]) -> list[str]:
    """Warn about each folder that several models share with different size limits."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for name, resolved in models.items():
        if limit := resolved[_DISK].value:
            folders[resolved[_DIR].value][name] = limit
    return [
        f"{' and '.join(limits)} keep their prompt caches in {folder}, so the least of their "
        f"limits, {format_size(min(limits.values()))}, removes the others' entries too. Give them "
        f"one {_DISK}, or each a {_DIR}."
        for folder, limits in folders.items()
        if len(set(limits.values())) > 1
    ]


def with_folder(resolved: ResolvedSettings, cache_folder: Path) -> ResolvedSettings:
    """Default prompt_cache.dir to the user's cache folder, if the disk cache is on."""
    if resolved[_DISK].value and not resolved[_DIR].value:
        return resolved.derive(_DIR, str(cache_folder), "the user's cache folder")
    return resolved
