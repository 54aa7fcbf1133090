"""Writing prompt-cache entries to disk in the background, a few blocks in each step.

A queued entry retains its blocks like a running sequence until it is written. So the queue needs no
memory of its own, eviction never waits for the disk, and no block changes before it is saved.

A page is a fixed run of a prompt's tokens. It has one block, and one file, in each KV cache group.
"""

import logging
import math
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex, BlockKey
from launcher.engine.scheduling.kv_offload.folder import CacheFolder, size_on_disk
from launcher.engine.scheduling.kv_offload.storage import MIN_TOKENS, Storage
from launcher.engine.scheduling.prompt_cache import MAX_ENTRIES, CacheEntry
from launcher.memory.model_spec import FULL_ATTENTION

MAX_BLOCKING_SECONDS = 10  # how long a queued entry's memory may keep a request from starting
_WARN_AGAIN_SECONDS = 600
# A full folder deletes its oldest files. Each page's files are dated this much earlier than those
# of the page before, so that a prompt loses its last pages first.
_PAGE_AGE_NS = 1000

log = logging.getLogger("launcher")


@dataclass(eq=False)
class _WriteJob:
    """One queued entry. `times_ns` and `missing` are filled in when the job begins."""

    entry: CacheEntry
    times_ns: dict[str, int] = field(default_factory=dict)  # the mtime to give each of its files
    missing: deque[BlockKey] = field(default_factory=deque)  # the blocks still to be written
    blocking_since: float | None = None  # when a request first had to wait for its memory


class WriteQueue:
    """Writes entries in the order of their arrival, on one thread."""

    def __init__(self, blocks: BlockManager, counts: Counter[str]) -> None:
        self.thread = ThreadPoolExecutor(1, "prompt-cache-write")
        self.in_flight: dict[Future[Any], int] = {}  # each task's block size; 0 if it has no block
        self.dropped: WeakSet[CacheEntry] = WeakSet()  # entries whose writes were abandoned
        self._jobs: deque[_WriteJob] = deque()
        self._current_job: _WriteJob | None = None  # the job that the tasks in flight belong to
        self._blocks = blocks
        self._counts = counts
        self._warned_at: dict[int | None, float] = {}  # by errno

    @property
    def entries(self) -> list[CacheEntry]:
        return [job.entry for job in self._jobs]

    @property
    def bytes_in_flight(self) -> int:
        return sum(self.in_flight.values())

    def recount(self, folder: CacheFolder) -> None:
        """Recount the folder's files and delete any excess. This also tests that it is writable."""
        self.in_flight[self.thread.submit(folder.recount)] = 0

    def offer(self, entry: CacheEntry) -> None:
        """Queue `entry` and retain its blocks, unless it is too short to be worth writing."""
        if len(entry.tokens) >= MIN_TOKENS:
            self.dropped.discard(entry)
            self._blocks.retain(blocks_of(entry.block_table))
            self._jobs.append(_WriteJob(entry))
            if len(self._jobs) > MAX_ENTRIES:
                self.drop_oldest()

    def drop_oldest(self) -> bool:
        """Abandon the oldest queued entry. Return False if the queue is empty."""
        if not self._jobs:
            return False
        self.dropped.add(self._jobs[0].entry)
        self._counts["disk_dropped_entries"] += 1
        self._release_oldest()
        return True

    def note_memory_wait(self, now: float) -> bool:
        """Note that a request lacks memory to start, and drop entries that have held it too long.

        Return whether the queue held any blocks, in which case waiting may free enough.
        """
        had_jobs = bool(self._jobs)
        for job in self._jobs:
            if job.blocking_since is None:
                job.blocking_since = now
        while self._jobs and now - (self._jobs[0].blocking_since or 0) > MAX_BLOCKING_SECONDS:
            self.drop_oldest()
        return had_jobs

    def collect(self, storage: Storage) -> None:
        """Count the finished tasks. If a block was not written, skip the rest of its entry."""
        for future in [future for future in self.in_flight if future.done()]:
            block_bytes = self.in_flight.pop(future)
            written_bytes = 0
            try:
                written_bytes = future.result() or 0
            except OSError as error:
                self._counts["disk_errors"] += 1
                self._warn(error, storage.index.folder)
            self._counts["disk_written_bytes"] += written_bytes
            if block_bytes and not written_bytes and self._current_job:
                self._current_job.missing.clear()

    def advance(self, storage: Storage) -> None:
        """Start more writes. The bytes in flight never exceed the size of the largest block."""
        while self._jobs:
            job = self._jobs[0]
            if job is not self._current_job and not self.in_flight:
                self._begin(job, storage)
            while job.missing:
                key = job.missing[0]
                block_bytes = storage.block_bytes[key.kv_group]
                if self.bytes_in_flight + block_bytes > storage.largest_bytes:
                    return
                job.missing.popleft()
                block = job.entry.block_table[key.kv_group][key.table_index]
                saved = storage.serializer.save(key.kv_group, block)
                future = self.thread.submit(_write_block, storage.index, key, saved, job.times_ns)
                self.in_flight[future] = block_bytes
            if self.in_flight:  # lookups find the entry in this queue until its files exist
                return
            self._release_oldest()

    def _begin(self, job: _WriteJob, storage: Storage) -> None:
        """List the job's missing files, and mark the existing ones as recently used.

        An entry that is larger than the folder's limit is skipped, unless its first pages are of
        use by themselves, as they are when every layer of the model has full attention.
        """
        self._current_job = job
        folder = storage.index.folder
        now_ns = time.time_ns()
        block_keys = storage.index.block_keys(job.entry.tokens, job.entry.cache_salt)
        entry_bytes = sum(size_on_disk(storage.block_bytes[key.kv_group]) for key in block_keys)
        if entry_bytes <= folder.limit_bytes or storage.block_bytes.keys() == {FULL_ATTENTION}:
            job.times_ns = {key.name: now_ns - _PAGE_AGE_NS * key.page_number for key in block_keys}
            job.missing = deque(key for key in block_keys if not folder.has(key.name))
            self.in_flight[self.thread.submit(folder.touch, job.times_ns)] = 0

    def _warn(self, error: OSError, folder: CacheFolder) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(error.errno, -math.inf) > _WARN_AGAIN_SECONDS:
            self._warned_at[error.errno] = now
            log.warning(
                "The prompt cache cannot write to %s: %s. Nothing is saved to disk until it can. "
                "Fix the cause, or choose another folder with --prompt-cache-dir.",
                folder.root,
                error.strerror,
            )

    def _release_oldest(self) -> None:
        self._blocks.release(blocks_of(self._jobs.popleft().entry.block_table))


def _write_block(
    index: BlockIndex, key: BlockKey, saved: SavedBlock, times_ns: dict[str, int]
) -> int:
    """Write one block without evicting the other files of its entry. Return the bytes written."""
    written_bytes = index.write(key, saved, spared=times_ns)
    index.folder.touch({key.name: times_ns[key.name]})
    return written_bytes
