"""What the scheduler sees of the disk. Until it is given a storage, it does nothing."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from launcher.engine.protocol.scheduler_output import BlockTable
from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.engine.scheduling.kv_offload.restore import Restore
from launcher.engine.scheduling.kv_offload.storage import MIN_TOKENS, Storage
from launcher.engine.scheduling.kv_offload.write_queue import WriteQueue
from launcher.engine.scheduling.prompt_cache import CacheEntry, PrefixMatch, PromptCache
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS
from launcher.planning.disk_cache import BLOCKS_IN_FLIGHT

_MAX_RESTORES = 3  # for one start: a damaged file that cannot be removed is found again
_IDLE_SECONDS = 0.02


class DiskCache:
    def __init__(
        self, blocks: BlockManager, prompt_cache: PromptCache, counts: Counter[str]
    ) -> None:
        self.storage: Storage | None = None
        self.writes = WriteQueue(blocks, counts)
        self._blocks, self._prompt_cache, self._counts = blocks, prompt_cache, counts
        self._restore: Restore | None = None  # one at a time
        self.readers = ThreadPoolExecutor(BLOCKS_IN_FLIGHT, "prompt-cache-read")

    def attach(self, storage: Storage) -> None:
        self.storage, self._prompt_cache.on_insert = storage, self.writes.offer
        self.writes.recount(storage.catalog.folder)

    @property
    def holds_blocks(self) -> bool:
        return bool(self._restore or self.writes.entries)

    @property
    def transfer_bytes(self) -> int:
        return self.writes.bytes_in_flight + (self._restore.bytes_in_flight if self._restore else 0)

    @property
    def due(self) -> bool:
        """Whether `exchange` has work, and is not only waiting for the disk."""
        futures = self._futures()
        return any(future.done() for future in futures) if futures else self.holds_blocks

    def exchange(self) -> None:
        """Move a few blocks between the device and the threads. A restore comes before writes."""
        if not (storage := self.storage):
            return
        self.writes.collect(storage)
        if restore := self._restore:
            restore.collect()
            most_bytes = BLOCKS_IN_FLIGHT * storage.largest_bytes - self.writes.bytes_in_flight
            restore.advance(self.readers, most_bytes)
            if restore.done:
                self._finish(restore)
        else:
            self.writes.advance(storage)

    def wait(self) -> None:
        """For an engine that has nothing else to do."""
        if futures := self._futures():
            wait(futures, _IDLE_SECONDS, FIRST_COMPLETED)

    def restores(
        self, each: Sequence, match: PrefixMatch, fits: Callable[[BlockTable], bool]
    ) -> bool:
        """Whether to wait for a longer prefix than memory has. It arrives in the prompt cache.

        `fits` says whether the sequence could start, given these pages that are in memory.
        """
        storage = self.storage
        cache_salt = each.request.cache_salt
        least = match.length + MIN_TOKENS
        if not storage or each.needs_prompt_logprobs or least >= len(each.tokens):
            return False
        if self._restore and each.restores:
            return True
        if each.restores == _MAX_RESTORES:
            return False
        found = storage.catalog.find(each.tokens[:-1], cache_salt, least)
        if not found or self._restore:
            return bool(found)
        known = match.length // PAGE_TOKENS
        shared = {
            p: own[:known] if p == FULL_ATTENTION else () for p, own in match.block_table.items()
        }
        if not fits(shared):
            return False
        table = self._blocks.make_prefix(shared, found.length)
        is_snapshot = table.keys() != {FULL_ATTENTION}
        entry = CacheEntry(each.tokens[: found.length], table, None, is_snapshot, cache_salt)
        places = [
            place for place in found.places if place.pool != FULL_ATTENTION or place.number >= known
        ]
        self._restore = Restore(entry, places, storage)
        each.restores += 1
        return True

    def give_way(self) -> bool:
        """Let go of some blocks that running requests need, if any are held."""
        if self.writes.drop_oldest():
            return True
        if restore := self._restore:
            self._end(restore)
        return restore is not None

    def clear(self) -> None:
        while self.give_way():
            pass

    def forget(self, each: Sequence) -> None:
        if self.storage:
            self.writes.thread.submit(
                self.storage.catalog.forget, each.tokens, each.request.cache_salt
            )

    def offer_dropped(self) -> None:
        for entry in self._prompt_cache.entries:
            if entry in self.writes.dropped:
                self.writes.offer(entry)

    def _futures(self) -> list[Future[Any]]:
        return [*self.writes.in_flight, *(self._restore.in_flight if self._restore else ())]

    def _finish(self, restore: Restore) -> None:
        self._counts["disk_errors" if restore.failed else "disk_restores"] += 1
        if not restore.failed:
            self._prompt_cache.adopt(restore.entry)
        self._end(restore)

    def _end(self, restore: Restore) -> None:
        self._blocks.release(blocks_of(restore.entry.block_table))
        self._restore = None
