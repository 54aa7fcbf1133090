"""Writing entries behind the requests that made them, a little in each step.

An entry holds its blocks as a running sequence does until it is written. So the queue takes no
memory of its own, eviction never waits for a disk, and no one changes a block before it is saved.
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
from launcher.engine.scheduling.kv_offload.folder import CacheFolder, charge
from launcher.engine.scheduling.kv_offload.storage import MIN_TOKENS, Storage
from launcher.engine.scheduling.prompt_cache import MAX_ENTRIES, CacheEntry
from launcher.memory.model_spec import FULL_ATTENTION

PATIENCE_SECONDS = 10  # for so long an entry may keep a request from starting
_WARN_AGAIN_SECONDS = 600
_PAGE_AGE_NS = 1000  # each page counts as older than the one before, so an entry goes from its end

log = logging.getLogger("launcher")


@dataclass(eq=False)
class _Job:
    entry: CacheEntry
    times_ns: dict[str, int] = field(default_factory=dict)  # of all its files, once it has begun
    missing: deque[BlockKey] = field(default_factory=deque)
    in_the_way_since: float | None = None


class WriteQueue:
    def __init__(self, blocks: BlockManager, counts: Counter[str]) -> None:
        self.thread = ThreadPoolExecutor(1, "prompt-cache-write")
        self.in_flight: dict[Future[Any], int] = {}  # and the bytes that each holds
        self.dropped: WeakSet[CacheEntry] = WeakSet()
        self._jobs: deque[_Job] = deque()
        self._begun: _Job | None = None  # whose files are in flight
        self._blocks, self._counts = blocks, counts
        self._warned_at: dict[int | None, float] = {}  # by errno

    @property
    def entries(self) -> list[CacheEntry]:
        return [job.entry for job in self._jobs]

    @property
    def bytes_in_flight(self) -> int:
        return sum(self.in_flight.values())

    def recount(self, folder: CacheFolder) -> None:
        """Bring the folder within its limit. This also finds out whether it can be written."""
        self.in_flight[self.thread.submit(folder.recount)] = 0

    def offer(self, entry: CacheEntry) -> None:
        if len(entry.tokens) >= MIN_TOKENS:
            self.dropped.discard(entry)
            self._blocks.retain(blocks_of(entry.block_table))
            self._jobs.append(_Job(entry))
            if len(self._jobs) > MAX_ENTRIES:
                self.drop_oldest()

    def drop_oldest(self) -> bool:
        if not self._jobs:
            return False
        self.dropped.add(self._jobs[0].entry)
        self._counts["disk_dropped_entries"] += 1
        self._release_oldest()
        return True

    def make_way(self, now: float) -> bool:
        """A request is short of memory. Returns whether it may get some that was held here."""
        held = bool(self._jobs)
        for job in self._jobs:
            job.in_the_way_since = now if job.in_the_way_since is None else job.in_the_way_since
        while self._jobs and now - (self._jobs[0].in_the_way_since or 0) > PATIENCE_SECONDS:
            self.drop_oldest()
        return held

    def collect(self, storage: Storage) -> None:
        for future in [future for future in self.in_flight if future.done()]:
            is_block, written = self.in_flight.pop(future), 0
            try:
                written = future.result() or 0
            except OSError as error:
                self._counts["disk_errors"] += 1
                self._warn(error, storage.catalog.folder)
            self._counts["disk_written_bytes"] += written
            if is_block and not written and self._begun:
                self._begun.missing.clear()

    def advance(self, storage: Storage) -> None:
        """Start as many writes as make up the largest block."""
        while self._jobs:
            job = self._jobs[0]
            if job is not self._begun and not self.in_flight:
                self._begin(job, storage)
            while job.missing:
                place = job.missing[0]
                size = storage.block_bytes[place.pool]
                if self.bytes_in_flight + size > storage.largest_bytes:
                    return
                job.missing.popleft()
                saved = storage.device.save(
                    place.pool, job.entry.block_table[place.pool][place.position]
                )
                future = self.thread.submit(_write, storage.catalog, place, saved, job.times_ns)
                self.in_flight[future] = size
            if self.in_flight:  # until its files can be found, it is found here
                return
            self._release_oldest()

    def _begin(self, job: _Job, storage: Storage) -> None:
        self._begun, folder, now = job, storage.catalog.folder, time.time_ns()
        places = storage.catalog.places(job.entry.tokens, job.entry.cache_salt)
        size = sum(charge(storage.block_bytes[place.pool]) for place in places)
        if size <= folder.limit_bytes or storage.block_bytes.keys() == {
            FULL_ATTENTION
        }:  # or its start does
            job.times_ns = {place.name: now - _PAGE_AGE_NS * place.number for place in places}
            job.missing = deque(place for place in places if not folder.has(place.name))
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


def _write(
    catalog: BlockIndex, place: BlockKey, saved: SavedBlock, times_ns: dict[str, int]
) -> int:
    written = catalog.write(place, saved, spared=times_ns)
    catalog.folder.touch({place.name: times_ns[place.name]})
    return written
