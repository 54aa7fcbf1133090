"""Reading one prefix from disk into new blocks, while other sequences keep running."""

import time
from collections import deque
from concurrent.futures import Executor, Future

from launcher.engine.scheduling.kv_offload.block_file import SPARE_BYTES, SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockKey
from launcher.engine.scheduling.kv_offload.storage import Storage
from launcher.engine.scheduling.prompt_cache import CacheEntry


class Restore:
    """Fills the blocks of `entry` from the files that `block_keys` name, a few at a time.

    A few buffers go round: threads read and verify some while the engine empties another. Fresh
    memory for each block would cost more in page faults than the read itself.
    """

    def __init__(self, entry: CacheEntry, block_keys: list[BlockKey], storage: Storage) -> None:
        self.entry = entry
        self.failed = False
        self.began = time.monotonic()
        self.total_bytes = storage.bytes_of(block_keys)
        self.in_flight: dict[Future[SavedBlock | None], tuple[BlockKey, memoryview]] = {}
        self._unread = deque(block_keys)
        self._storage = storage
        self._buffer_bytes = max(storage.block_bytes[key.kv_group] for key in block_keys)

    @property
    def done(self) -> bool:
        return not self._unread and not self.in_flight

    @property
    def bytes_in_flight(self) -> int:
        return len(self.in_flight) * self._buffer_bytes

    def advance(self, threads: Executor, max_bytes: int) -> None:
        """Copy the blocks that have been read to the device, and read on in `max_bytes` of buffers.

        After a failure the other files are still read, so that one pass removes all damaged ones.
        """
        serializer = self._storage.serializer
        for future in [future for future in self.in_flight if future.done()]:
            key, buffer = self.in_flight.pop(future)
            saved = future.result()
            if saved is None:
                self.failed = True
            elif not self.failed:
                block = self.entry.block_table[key.kv_group][key.table_index]
                serializer.restore(key.kv_group, block, saved)
            if self._unread:
                self._start_read(threads, buffer)
        while self._unread and self.bytes_in_flight + self._buffer_bytes <= max_bytes:
            self._start_read(threads, serializer.make_buffer(self._buffer_bytes + SPARE_BYTES))

    def _start_read(self, threads: Executor, buffer: memoryview) -> None:
        key = self._unread.popleft()
        self.in_flight[threads.submit(self._read, key, buffer)] = (key, buffer)

    def _read(self, key: BlockKey, buffer: memoryview) -> SavedBlock | None:
        index = self._storage.index
        # Mark the file as recently used. A full-attention page needs no mark here: it gets one
        # when the sequence's own entry is written.
        if key.kv_group.window or not key.kv_group.paged:
            index.folder.touch({key.name: time.time_ns()})
        return index.read(key, buffer)
