"""The scheduler's interface to the prompt cache on disk."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any
from weakref import WeakSet

from launcher.engine.protocol.scheduler_output import BlockTable
from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.engine.scheduling.kv_offload.rates import TransferRates
from launcher.engine.scheduling.kv_offload.restore import Restore
from launcher.engine.scheduling.kv_offload.storage import MIN_TOKENS, Storage
from launcher.engine.scheduling.kv_offload.write_queue import WriteQueue
from launcher.engine.scheduling.prompt_cache import CacheEntry, PrefixMatch, PromptCache
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS
from launcher.planning.disk_cache import BLOCKS_IN_FLIGHT

# For one start of a sequence. A damaged file that cannot be removed would be retried forever.
_MAX_RESTORES = 3
_IDLE_SECONDS = 0.02


class DiskCache:
    """Runs the writes to disk, and one restore at a time. It does nothing before `attach`."""

    def __init__(
        self, blocks: BlockManager, prompt_cache: PromptCache, counts: Counter[str]
    ) -> None:
        self.storage: Storage | None = None
        self.writes = WriteQueue(blocks, counts)
        self.readers = ThreadPoolExecutor(BLOCKS_IN_FLIGHT, "prompt-cache-read")
        self.rates = TransferRates()
        self._prefilling: WeakSet[Sequence] = WeakSet()  # those for which a restore is slower
        self._blocks = blocks
        self._prompt_cache = prompt_cache
        self._counts = counts
        self._restore: Restore | None = None

    def attach(self, storage: Storage) -> None:
        """Start using `storage`: every new prompt-cache entry is now queued for writing."""
        self.storage = storage
        self._prompt_cache.on_insert = self.writes.offer
        self.writes.recount(storage.index.folder)

    @property
    def holds_blocks(self) -> bool:
        """Whether a restore or a pending write keeps blocks in memory."""
        return bool(self._restore or self.writes.entries)

    @property
    def transfer_bytes(self) -> int:
        """The size of the blocks that are being read or written."""
        return self.writes.bytes_in_flight + (self._restore.bytes_in_flight if self._restore else 0)

    @property
    def due(self) -> bool:
        """Whether `exchange` can make progress now, without waiting for the disk."""
        futures = self._futures()
        return any(future.done() for future in futures) if futures else self.holds_blocks

    def exchange(self) -> None:
        """Move a few blocks between the device and the I/O threads. A restore goes before writes.

        No step may be in flight.
        """
        storage = self.storage
        if not storage:
            return
        self.writes.collect(storage)
        if restore := self._restore:
            max_bytes = BLOCKS_IN_FLIGHT * storage.largest_bytes - self.writes.bytes_in_flight
            restore.advance(self.readers, max_bytes)
            if restore.done:
                self._finish_restore(restore)
        else:
            self.writes.advance(storage)

    def wait(self) -> None:
        """Wait briefly for a read or a write to end, so that an idle engine does not spin."""
        if futures := self._futures():
            wait(futures, _IDLE_SECONDS, FIRST_COMPLETED)

    def waits_for_restore(
        self, seq: Sequence, match: PrefixMatch, fits: Callable[[BlockTable], bool]
    ) -> bool:
        """Return whether `seq` should wait for a longer prefix than `match` to come from disk.

        Start restoring that prefix into the prompt cache, unless another restore is under way or
        a prefill would be faster. `fits` says whether `seq` could start, given a table of the pages
        already in memory.
        """
        storage = self.storage
        cache_salt = seq.request.cache_salt
        min_length = match.length + MIN_TOKENS
        if not storage or seq.needs_prompt_logprobs or min_length >= len(seq.tokens):
            return False
        if self._restore and seq.num_restores:
            return True
        if seq.num_restores == _MAX_RESTORES or seq in self._prefilling:
            return False
        disk_match = storage.index.find(seq.cache_tokens[:-1], cache_salt, min_length)
        if not disk_match:
            return False
        # The full-attention pages that memory already has are shared, not read again.
        num_shared_pages = match.length // PAGE_TOKENS
        block_keys = [
            key
            for key in disk_match.block_keys
            if key.kv_group != FULL_ATTENTION or key.page_number >= num_shared_pages
        ]
        positions = range(match.length, disk_match.length)
        if self.rates.choose_prefill(positions, storage.bytes_of(block_keys)):
            self._prefilling.add(seq)
            self._counts["disk_skipped_restores"] += 1
            return False
        if self._restore:
            return True
        shared_table = {
            kv_group: blocks[:num_shared_pages] if kv_group == FULL_ATTENTION else ()
            for kv_group, blocks in match.block_table.items()
        }
        if not fits(shared_table):
            return False
        block_table = self._blocks.make_prefix(shared_table, disk_match.length)
        entry = CacheEntry(
            seq.cache_tokens[: disk_match.length],
            block_table,
            is_snapshot=block_table.keys() != {FULL_ATTENTION},
            cache_salt=cache_salt,
        )
        self._restore = Restore(entry, block_keys, storage)
        seq.num_restores += 1
        return True

    def drop_transfer(self) -> bool:
        """Free memory by abandoning the oldest pending write, or else the restore.

        Return False if there is neither.
        """
        if self.writes.drop_oldest():
            return True
        if not self._restore:
            return False
        self._release_restore(self._restore)
        return True

    def clear(self) -> None:
        """Abandon all transfers. The files on disk stay."""
        while self.drop_transfer():
            pass

    def forget(self, seq: Sequence) -> None:
        """Remove, in the background, every file that the tokens of `seq` could reuse."""
        if self.storage:
            self.writes.thread.submit(
                self.storage.index.forget, seq.cache_tokens, seq.request.cache_salt
            )

    def offer_dropped(self) -> None:
        """Queue again the entries whose writes were abandoned, if they are still in memory."""
        for entry in self._prompt_cache.entries:
            if entry in self.writes.dropped:
                self.writes.offer(entry)

    def _futures(self) -> list[Future[Any]]:
        return [*self.writes.in_flight, *(self._restore.in_flight if self._restore else ())]

    def _finish_restore(self, restore: Restore) -> None:
        self._counts["disk_errors" if restore.failed else "disk_restores"] += 1
        if not restore.failed:
            self._prompt_cache.adopt(restore.entry)
            self.rates.note_restore(restore.total_bytes, time.monotonic() - restore.began)
        self._release_restore(restore)

    def _release_restore(self, restore: Restore) -> None:
        self._blocks.release(blocks_of(restore.entry.block_table))
        self._restore = None
