"""Reading one prefix back into new blocks, while other requests go on."""

import time
from collections import deque
from concurrent.futures import Executor, Future

from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockKey
from launcher.engine.scheduling.kv_offload.storage import Storage
from launcher.engine.scheduling.prompt_cache import CacheEntry


class Restore:
    def __init__(self, entry: CacheEntry, places: list[BlockKey], storage: Storage) -> None:
        self.entry, self.failed = entry, False
        self.in_flight: dict[Future[SavedBlock | None], BlockKey] = {}
        self._unread, self._storage = deque(places), storage

    @property
    def done(self) -> bool:
        return not self._unread and not self.in_flight

    @property
    def bytes_in_flight(self) -> int:
        return sum(self._storage.block_bytes[place.pool] for place in self.in_flight.values())

    def collect(self) -> None:
        """After a failure the rest is still read, which removes every damaged file at once."""
        for future in [future for future in self.in_flight if future.done()]:
            place, saved = self.in_flight.pop(future), future.result()
            self.failed |= saved is None
            if saved and not self.failed:
                block = self.entry.block_table[place.pool][place.position]
                self._storage.device.restore(place.pool, block, saved)

    def advance(self, threads: Executor, most_bytes: int) -> None:
        sizes = self._storage.block_bytes
        while self._unread:
            if self.bytes_in_flight + sizes[self._unread[0].pool] > most_bytes:
                return
            place = self._unread.popleft()
            self.in_flight[threads.submit(self._read, place)] = place

    def _read(self, place: BlockKey) -> SavedBlock | None:
        catalog = self._storage.catalog
        if place.pool.window or not place.pool.paged:  # pages are touched with the next entry
            catalog.folder.touch({place.name: time.time_ns()})
        return catalog.read(place, self._storage.block_bytes[place.pool])
