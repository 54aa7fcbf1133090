"""The two ends between which blocks travel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from launcher.engine.scheduling.disk.block_file import Saved
from launcher.engine.scheduling.disk.catalog import Catalog
from launcher.planning.shape import Pool

MIN_TOKENS = 64  # fewer are read again, and neither written nor restored


class Device(Protocol):
    """It is called only while no step is in flight."""

    def save(self, pool: Pool, block: int) -> Saved: ...

    def restore(self, pool: Pool, block: int, saved: Saved) -> None: ...


@dataclass(frozen=True)
class Storage:
    catalog: Catalog
    device: Device
    block_bytes: Mapping[Pool, int]

    @property
    def largest_bytes(self) -> int:
        return max(self.block_bytes.values())
