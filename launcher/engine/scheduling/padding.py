"""How much padding the stores may keep. It takes only what requests leave."""

from collections import Counter
from collections.abc import Mapping

from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.costs import Costs
from launcher.memory.model_spec import KVCacheGroup, count_pages


class PaddingAllowance:
    def __init__(self, costs: Costs) -> None:
        self.bytes = 0
        self.blocks: Mapping[KVCacheGroup, int] = {}
        self._pools = costs.padded
        self._page_bytes = sum(costs.model_spec.page_bytes.values())
        self._most: Counter[KVCacheGroup] = Counter()  # blocks and padding, as last allowed

    def wanted_bytes(self, running: list[Sequence]) -> int:
        """For the running sequences. Old entries of the prompt cache give way to this much."""
        pools = self._pools.items()
        return self._bytes_of({p: x.wanted(_count(running, p), len(running)) for p, x in pools})

    def allow(self, running: list[Sequence], cached_bytes: int, free_bytes: int) -> None:
        """The lane that a sequence leaves may stay while others run, so that they need not move."""
        held, wanted = Counter[KVCacheGroup](), {}
        for pool, each in self._pools.items():
            held[pool] = _count(running, pool) + (pool.paged and cached_bytes // self._page_bytes)
            left_behind = self._most[pool] - held[pool] if running else 0
            wanted[pool] = max(each.wanted(held[pool], len(running)), left_behind)
        whole = self._bytes_of(wanted)
        share = min(max(free_bytes, 0), whole)
        self.blocks = {pool: count * share // max(whole, 1) for pool, count in wanted.items()}
        self.bytes, self._most = self._bytes_of(self.blocks), held + Counter(self.blocks)

    def _bytes_of(self, blocks: Mapping[KVCacheGroup, int]) -> int:
        return sum(self._pools[pool].block_bytes * count for pool, count in blocks.items())


def _count(running: list[Sequence], pool: KVCacheGroup) -> int:
    """Their blocks, with those that they are about to get."""
    if not pool.paged:
        return len(running)
    held = {page for each in running for page in each.block_table[pool]} - {NULL_BLOCK}
    coming = (
        min(
            count_pages(each.num_reserved_tokens) - len(each.block_table[pool]),
            pool.most_pages(each.num_reserved_tokens, 1),
        )
        for each in running
    )
    return len(held) + sum(coming)
