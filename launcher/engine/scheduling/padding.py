"""Deciding how many empty blocks the portable stores may keep as padding.

Padding lets a store run sequences of similar length in one call. It gets only the memory that the
requests leave.
"""

from collections import Counter
from collections.abc import Mapping

from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.costs import Costs
from launcher.memory.model_spec import KVCacheGroup, count_pages


class PaddingAllowance:
    """The padding that is allowed at present: `blocks` for each KV cache group, `bytes` in all."""

    def __init__(self, costs: Costs) -> None:
        self.bytes = 0
        self.blocks: Mapping[KVCacheGroup, int] = {}
        self._pools = costs.padded
        self._page_bytes = sum(costs.model_spec.page_bytes.values())
        self._last_totals: Counter[KVCacheGroup] = Counter()  # blocks in use plus padding

    def wanted_bytes(self, running: list[Sequence]) -> int:
        """Return the padding that `running` could use. Old cache entries are evicted for it."""
        wanted_blocks = {
            kv_group: pool.num_spare_blocks(_count_blocks(running, kv_group), len(running))
            for kv_group, pool in self._pools.items()
        }
        return self._bytes_of(wanted_blocks)

    def allow(self, running: list[Sequence], cached_bytes: int, free_bytes: int) -> None:
        """Set the allowance to the padding that the stores could use, scaled to fit `free_bytes`.

        While any sequence runs, the lane of a finished one may stay as padding, so that the others
        need not move.
        """
        used_blocks: Counter[KVCacheGroup] = Counter()
        wanted_blocks = {}
        for kv_group, pool in self._pools.items():
            num_used = _count_blocks(running, kv_group)
            if kv_group.paged:
                num_used += cached_bytes // self._page_bytes
            num_vacated = self._last_totals[kv_group] - num_used if running else 0
            used_blocks[kv_group] = num_used
            wanted_blocks[kv_group] = max(
                pool.num_spare_blocks(num_used, len(running)), num_vacated
            )
        wanted_bytes = self._bytes_of(wanted_blocks)
        granted_bytes = min(max(free_bytes, 0), wanted_bytes)
        self.blocks = {
            kv_group: num_blocks * granted_bytes // max(wanted_bytes, 1)
            for kv_group, num_blocks in wanted_blocks.items()
        }
        self.bytes = self._bytes_of(self.blocks)
        self._last_totals = used_blocks + Counter(self.blocks)

    def _bytes_of(self, blocks: Mapping[KVCacheGroup, int]) -> int:
        return sum(self._pools[kv_group].block_bytes * count for kv_group, count in blocks.items())


def _count_blocks(running: list[Sequence], kv_group: KVCacheGroup) -> int:
    """Count the blocks of `running` in `kv_group`, including reserved ones not yet allocated."""
    if not kv_group.paged:
        return len(running)
    pages = {page for seq in running for page in seq.block_table[kv_group]} - {NULL_BLOCK}
    num_unallocated = sum(
        min(
            count_pages(seq.num_reserved_tokens) - len(seq.block_table[kv_group]),
            kv_group.most_pages(seq.num_reserved_tokens, 1),
        )
        for seq in running
    )
    return len(pages) + num_unallocated
