"""Counting blocks of state. A block is charged once, however many tables name it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count

from launcher.engine.protocol.scheduler_output import (
    NULL_BLOCK,
    BlockChanges,
    BlockCopy,
    BlockTable,
)
from launcher.memory.model_spec import (
    PAGE_TOKENS,
    RECURRENT_STATE,
    KVCacheGroup,
    ModelSpec,
    count_pages,
)


@dataclass(slots=True)
class _Block:
    bytes: int
    running: int = 0  # references from running sequences
    cached: int = 0  # and from the prompt cache


def blocks_of(table: BlockTable) -> Iterator[int]:
    return (block for block in chain.from_iterable(table.values()) if block != NULL_BLOCK)


def prefix_of(table: BlockTable, length: int) -> BlockTable | None:
    """The blocks that a sequence needs to go on from `length`, or None if one of them is gone."""
    prefix = {}
    for pool, blocks in table.items():
        if pool.paged:
            passed = pool.passed_pages(length)
            blocks = _without(blocks[: count_pages(length)], passed)
            if blocks.count(NULL_BLOCK) > len(passed):
                return None
        prefix[pool] = blocks
    return prefix


def written_next(table: BlockTable, length: int) -> dict[KVCacheGroup, int]:
    """Of a prefix's blocks, those that the token at `length` would change."""
    partial = length % PAGE_TOKENS
    return {pool: own[-1] for pool, own in table.items() if own and (partial or not pool.paged)}


def _without(pages: tuple[int, ...], passed: range) -> tuple[int, ...]:
    return (
        pages[: passed.start] + (NULL_BLOCK,) * len(passed) + pages[passed.stop :]
        if passed
        else pages
    )


class BlockManager:
    """Tables are immutable. The caller holds a running reference to each block that is made."""

    def __init__(self, shape: ModelSpec) -> None:
        self.running_bytes = 0
        self.cached_bytes = 0  # of the blocks that only the prompt cache holds
        self.empty: BlockTable = dict.fromkeys(
            [*shape.page_bytes, *[RECURRENT_STATE] * shape.has_slots], ()
        )
        self._shape = shape
        self._blocks: dict[int, _Block] = {}
        self._serial = count()
        self._freed: list[int] = []
        self._grown: list[BlockTable] = []
        self._copies: list[BlockCopy] = []
        self._pinned: list[int] = []  # sources of copies, kept until their step has run

    def bytes_of(self, blocks: Iterable[int]) -> int:
        return sum(self._blocks[block].bytes for block in blocks)

    def is_shared(self, block: int) -> bool:
        return self._blocks[block].running + self._blocks[block].cached > 1

    def runners(self, block: int) -> int:
        return self._blocks[block].running

    def missing_bytes(self, table: BlockTable, capacity: int, chunk: int) -> int:
        """The most that a table may gain on its way to `capacity` tokens."""
        missing = 0
        for pool, blocks in table.items():
            if pool.paged:
                held = len(blocks) - (blocks.count(NULL_BLOCK) if pool.window else 0)
                pages = pool.most_pages(capacity, chunk) - held
                missing += max(pages, 0) * self._shape.page_bytes[pool]
            else:
                missing += max(self._shape.slot_bytes(capacity, chunk) - self.bytes_of(blocks), 0)
        return missing

    def retain(self, blocks: Iterable[int], *, cached: bool = False) -> None:
        self._count(blocks, 1, cached)

    def release(self, blocks: Iterable[int], *, cached: bool = False) -> None:
        self._count(blocks, -1, cached)

    def extend(self, table: BlockTable, end: int, capacity: int, chunk: int) -> BlockTable:
        """Add blocks for a step up to `end`. Full attention gets its `capacity` at once."""
        grown = dict(table)
        for pool, blocks in table.items():
            if pool.paged:
                new = range(len(blocks), count_pages(end if pool.window else capacity))
                grown[pool] += tuple(self._new(self._shape.page_bytes[pool]) for _ in new)
            else:
                (slot,) = grown[pool] = blocks or (self._new(0),)
                growth = max(self._shape.slot_bytes(capacity, chunk) - self._blocks[slot].bytes, 0)
                self._blocks[slot].bytes += growth
                self.running_bytes += growth
        if grown != table:
            self._grown = [*(other for other in self._grown if other is not table), grown]
        return grown

    def make_prefix(self, shared: BlockTable, length: int) -> BlockTable:
        """All that a sequence needs to go on from `length`: these first pages, and new blocks."""
        self.retain(blocks_of(shared))
        table = dict(shared)
        for pool, own in shared.items():
            if pool.paged:
                size, passed = self._shape.page_bytes[pool], pool.passed_pages(length)
                new = range(len(own), count_pages(length))
                table[pool] += tuple(
                    NULL_BLOCK if page in passed else self._new(size) for page in new
                )
            else:
                table[pool] = (self._new(self._shape.slot_bytes(length, 1)),)
        self._grown.append(table)
        return table

    def remove_skipped_blocks(self, table: BlockTable, position: int) -> BlockTable:
        """Release the pages that have left their window."""
        slid = dict(table)
        for pool, pages in table.items():
            passed = pool.passed_pages(position)
            if passed and pages[passed[-1]] != NULL_BLOCK:
                self.release(
                    page for page in pages[passed.start : passed.stop] if page != NULL_BLOCK
                )
                slid[pool] = _without(pages, passed)
        return slid

    def copy_on_write(self, table: BlockTable, pools: Collection[KVCacheGroup]) -> BlockTable:
        """Replace the last block in each of these pools by a copy, which is free to change."""
        own = dict(table)
        for pool in pools:
            *rest, source = table[pool]
            target = self._new(self._blocks[source].bytes)
            own[pool] = (*rest, target)
            self._copies.append(BlockCopy(pool, source, target))
            self._pinned.append(source)
        if any(pool.paged for pool in pools):
            self._grown.append(own)
        return own

    def copy_slot(self, table: BlockTable) -> BlockTable:
        """The table with a copy of its slot, if it has one. The caller keeps the original too."""
        slots = table.get(RECURRENT_STATE, ())
        self.retain(slots)
        return self.copy_on_write(table, [RECURRENT_STATE] * len(slots))

    def unpin(self) -> None:
        self.release(self._pinned)
        self._pinned = []

    def take_changes(self) -> BlockChanges:
        """All that the stores must do to hold exactly the blocks that are counted here."""
        live = self._blocks.keys()
        grown = [table for table in self._grown if live >= set(blocks_of(table))]
        copies = [copy for copy in self._copies if copy.target in live]
        changes = BlockChanges(self._freed, grown, copies)
        self._freed, self._grown, self._copies = [], [], []
        return changes

    def _new(self, size: int) -> int:
        block = next(self._serial)
        self._blocks[block] = _Block(size)
        self.retain([block])
        return block

    def _count(self, blocks: Iterable[int], change: int, cached: bool) -> None:
        for number in blocks:
            block = self._blocks[number]
            self._charge(block, -block.bytes)
            if cached:
                block.cached += change
            else:
                block.running += change
            self._charge(block, block.bytes)
            if not block.running and not block.cached:
                del self._blocks[number]
                self._freed.append(number)

    def _charge(self, block: _Block, size: int) -> None:
        if block.running:
            self.running_bytes += size
        elif block.cached:
            self.cached_bytes += size
