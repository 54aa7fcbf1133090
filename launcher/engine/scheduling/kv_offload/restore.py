"""Reading one prefix from disk into new blocks, while other sequences keep running."""

import time
from collections import deque
from concurrent.futures import Executor, Future

from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockKey
from launcher.engine.scheduling.kv_offload.storage import Storage
from launcher.engine.scheduling.prompt_cache import CacheEntry


class Restore:
    """Fills the blocks of `entry` from the files that `block_keys` name, a few at a time."""

    def __init__(self, entry: CacheEntry, block_keys: list[BlockKey], storage: Storage) -> None:
        self.entry = entry
        self.failed = False
        self.in_flight: dict[Future[SavedBlock | None], BlockKey] = {}
        self._unread = deque(block_keys)
        self._storage = storage

    @property
    def done(self) -> bool:
        return not self._unread and not self.in_flight

    @property
    def bytes_in_flight(self) -> int:
        return sum(self._storage.block_bytes[key.kv_group] for key in self.in_flight.values())

    def collect(self) -> None:
        """Copy the blocks that have been read to the device.

        After a failure the other files are still read, so that one pass removes all damaged ones.
        """
        for future in [future for future in self.in_flight if future.done()]:
            key = self.in_flight.pop(future)
            saved = future.result()
            if saved is None:
                self.failed = True
            elif not self.failed:
                block = self.entry.block_table[key.kv_group][key.table_index]
                self._storage.serializer.restore(key.kv_group, block, saved)

    def advance(self, threads: Executor, max_bytes: int) -> None:
        """Start more reads, keeping at most `max_bytes` in flight."""
        block_bytes = self._storage.block_bytes
        while self._unread:
            if self.bytes_in_flight + block_bytes[self._unread[0].kv_group] > max_bytes:
                return
            key = self._unread.popleft()
            self.in_flight[threads.submit(self._read, key)] = key

    def _read(self, key: BlockKey) -> SavedBlock | None:
        index = self._storage.index
        # Mark the file as recently used. A full-attention page needs no mark here: it gets one
        # when the sequence's own entry is written.
        if key.kv_group.window or not key.kv_group.paged:
            index.folder.touch({key.name: time.time_ns()})
        return index.read(key, self._storage.block_bytes[key.kv_group])
