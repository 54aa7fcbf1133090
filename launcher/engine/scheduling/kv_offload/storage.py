"""The two ends of a transfer: the block files on disk, and the KV cache on the device."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex, BlockKey
from launcher.memory.model_spec import KVCacheGroup

MIN_TOKENS = 64  # fewer tokens are prefilled again: they are not worth a write or a restore


class BlockSerializer(Protocol):
    """Copies blocks between the device and the host. Called only while no step is in flight."""

    def save(self, kv_group: KVCacheGroup, block: int, /) -> SavedBlock: ...

    def make_buffer(self, num_bytes: int, /) -> memoryview:
        """Return memory for a thread to read blocks into, from which `restore` copies least."""

    def restore(self, kv_group: KVCacheGroup, block: int, saved: SavedBlock, /) -> None:
        """Write a block that was read into such a buffer. The buffer is then free again."""


@dataclass(frozen=True)
class Storage:
    """What a `DiskCache` needs to move one model's blocks."""

    index: BlockIndex
    serializer: BlockSerializer
    block_bytes: Mapping[KVCacheGroup, int]

    @property
    def largest_bytes(self) -> int:
        """The size of the largest kind of block."""
        return max(self.block_bytes.values())

    def bytes_of(self, block_keys: Iterable[BlockKey]) -> int:
        return sum(self.block_bytes[key.kv_group] for key in block_keys)
