"""The two ends between which blocks travel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex
from launcher.memory.model_spec import KVCacheGroup

MIN_TOKENS = 64  # fewer are read again, and neither written nor restored


class BlockSerializer(Protocol):
    """It is called only while no step is in flight."""

    def save(self, pool: KVCacheGroup, block: int) -> SavedBlock: ...

    def restore(self, pool: KVCacheGroup, block: int, saved: SavedBlock) -> None: ...


@dataclass(frozen=True)
class Storage:
    catalog: BlockIndex
    device: BlockSerializer
    block_bytes: Mapping[KVCacheGroup, int]

    @property
    def largest_bytes(self) -> int:
        return max(self.block_bytes.values())
