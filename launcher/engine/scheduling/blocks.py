"""Reference-counted blocks of KV and recurrent state.

A block is a page of KV, or a slot that holds one sequence's recurrent state. Blocks are only
numbers here: the stores on the device follow the `BlockChanges` of each step. A block's memory is
counted once, however many block tables refer to it.
"""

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
    num_running_refs: int = 0  # from running sequences, disk transfers and pending copies
    num_cached_refs: int = 0  # from prompt-cache entries


def blocks_of(block_table: BlockTable) -> Iterator[int]:
    """Yield the blocks of all KV cache groups in `block_table`, without null blocks."""
    return (block for block in chain.from_iterable(block_table.values()) if block != NULL_BLOCK)


def prefix_of(block_table: BlockTable, length: int) -> BlockTable | None:
    """Return the blocks needed to resume after `length` tokens, or None if one has been freed."""
    prefix = {}
    for kv_group, blocks in block_table.items():
        if kv_group.paged:
            skipped_pages = kv_group.passed_pages(length)
            blocks = _with_null_blocks(blocks[: count_pages(length)], skipped_pages)
            if blocks.count(NULL_BLOCK) > len(skipped_pages):
                return None
        prefix[kv_group] = blocks
    return prefix


def written_next(block_table: BlockTable, length: int) -> dict[KVCacheGroup, int]:
    """Return the blocks of a prefix that its next token changes: partial pages, and the slot."""
    ends_mid_page = length % PAGE_TOKENS != 0
    return {
        kv_group: blocks[-1]
        for kv_group, blocks in block_table.items()
        if blocks and (ends_mid_page or not kv_group.paged)
    }


def _with_null_blocks(pages: tuple[int, ...], skipped: range) -> tuple[int, ...]:
    if not skipped:
        return pages
    return pages[: skipped.start] + (NULL_BLOCK,) * len(skipped) + pages[skipped.stop :]


class BlockManager:
    """Allocates and frees blocks, and counts their bytes.

    Block tables are immutable, so methods return new ones. Each new block starts with one running
    reference, which belongs to the caller.
    """

    def __init__(self, model_spec: ModelSpec) -> None:
        self.running_bytes = 0  # of the blocks that have a running reference
        self.cached_bytes = 0  # of the blocks that only the prompt cache refers to
        kv_groups = list(model_spec.page_bytes)
        if model_spec.has_slots:
            kv_groups.append(RECURRENT_STATE)
        self.empty: BlockTable = dict.fromkeys(kv_groups, ())
        self.model_spec = model_spec
        self._blocks: dict[int, _Block] = {}
        self._block_ids = count()
        self._freed: list[int] = []
        self._freed_nan = False
        self._grown: list[BlockTable] = []  # whole tables that have a new or a copied block
        self._copies: list[BlockCopy] = []
        self._commits: dict[int, int] = {}
        self._pinned: list[int] = []  # the sources of copies, kept until their step has run

    def bytes_of(self, blocks: Iterable[int]) -> int:
        return sum(self._blocks[block].bytes for block in blocks)

    def is_shared(self, block: int) -> bool:
        return self._blocks[block].num_running_refs + self._blocks[block].num_cached_refs > 1

    def num_running_refs(self, block: int) -> int:
        return self._blocks[block].num_running_refs

    def missing_bytes(
        self, block_table: BlockTable, num_reserved_tokens: int, chunk_size: int
    ) -> int:
        """Return the most memory that a table gains while it grows to `num_reserved_tokens`."""
        missing_bytes = 0
        for kv_group, blocks in block_table.items():
            if kv_group.paged:
                num_pages = len(blocks) - (blocks.count(NULL_BLOCK) if kv_group.window else 0)
                num_missing = kv_group.most_pages(num_reserved_tokens, chunk_size) - num_pages
                missing_bytes += max(num_missing, 0) * self.model_spec.page_bytes[kv_group]
            else:
                slot_bytes = self.model_spec.slot_bytes(num_reserved_tokens, chunk_size)
                missing_bytes += max(slot_bytes - self.bytes_of(blocks), 0)
        return missing_bytes

    def retain(self, blocks: Iterable[int], *, cached: bool = False) -> None:
        """Add a running reference to each block, or with `cached` one from the prompt cache."""
        self._change_refs(blocks, 1, cached)

    def release(self, blocks: Iterable[int], *, cached: bool = False) -> None:
        """Undo `retain`, and free each block that has no reference left."""
        self._change_refs(blocks, -1, cached)

    def extend(
        self, block_table: BlockTable, end: int, num_reserved_tokens: int, chunk_size: int
    ) -> BlockTable:
        """Allocate the blocks for a step that ends at position `end`.

        A sliding window gets only those pages. Full attention and the slot get enough for
        `num_reserved_tokens` at once.
        """
        grown = dict(block_table)
        for kv_group, blocks in block_table.items():
            if kv_group.paged:
                num_pages = count_pages(end if kv_group.window else num_reserved_tokens)
                page_bytes = self.model_spec.page_bytes[kv_group]
                new_pages = range(len(blocks), num_pages)
                grown[kv_group] += tuple(self._allocate(page_bytes) for _ in new_pages)
            else:
                grown[kv_group] = blocks or (self._allocate(0),)
                (slot,) = grown[kv_group]
                slot_bytes = self.model_spec.slot_bytes(num_reserved_tokens, chunk_size)
                growth_bytes = max(slot_bytes - self._blocks[slot].bytes, 0)
                self._blocks[slot].bytes += growth_bytes
                self.running_bytes += growth_bytes
        if grown != block_table:
            self._grown = [table for table in self._grown if table is not block_table]
            self._grown.append(grown)
        return grown

    def make_prefix(self, shared_table: BlockTable, length: int) -> BlockTable:
        """Build the table of a prefix of `length` tokens, for a restore from disk to fill.

        Its first pages are those of `shared_table`, which are retained. The other blocks are new.
        """
        self.retain(blocks_of(shared_table))
        block_table = dict(shared_table)
        for kv_group, shared_pages in shared_table.items():
            if kv_group.paged:
                page_bytes = self.model_spec.page_bytes[kv_group]
                skipped_pages = kv_group.passed_pages(length)
                block_table[kv_group] += tuple(
                    NULL_BLOCK if page in skipped_pages else self._allocate(page_bytes)
                    for page in range(len(shared_pages), count_pages(length))
                )
            else:
                block_table[kv_group] = (self._allocate(self.model_spec.slot_bytes(length, 1)),)
        self._grown.append(block_table)
        return block_table

    def remove_skipped_blocks(self, block_table: BlockTable, position: int) -> BlockTable:
        """Release the pages that have left their sliding window, and put null blocks there."""
        new_table = dict(block_table)
        for kv_group, pages in block_table.items():
            skipped = kv_group.passed_pages(position)
            if skipped and pages[skipped[-1]] != NULL_BLOCK:
                self.release(
                    page for page in pages[skipped.start : skipped.stop] if page != NULL_BLOCK
                )
                new_table[kv_group] = _with_null_blocks(pages, skipped)
        return new_table

    def copy_on_write(self, block_table: BlockTable, shared: Collection[int]) -> BlockTable:
        """Replace each of the `shared` blocks of a table with a private copy.

        The caller's reference to each original is taken over, and released by `unpin`.
        """

        def copy(kv_group: KVCacheGroup, source: int) -> int:
            target = self._allocate(self._blocks[source].bytes)
            self._copies.append(BlockCopy(kv_group, source, target))
            self._pinned.append(source)
            return target

        new_table = {
            kv_group: tuple(copy(kv_group, block) if block in shared else block for block in blocks)
            for kv_group, blocks in block_table.items()
        }
        if any(
            new_table[kv_group] != block_table[kv_group] for kv_group in new_table if kv_group.paged
        ):
            self._grown.append(new_table)
        return new_table

    def copy_slot(self, block_table: BlockTable) -> BlockTable:
        """Return the table with a copy of its slot, if it has one. The original stays valid."""
        slots = block_table.get(RECURRENT_STATE, ())
        self.retain(slots)
        return self.copy_on_write(block_table, slots)

    def commit(self, block_table: BlockTable, num_accepted: int) -> None:
        """Have the table's slot keep only this many of the last step's draft tokens."""
        (slot,) = block_table[RECURRENT_STATE]
        self._commits[slot] = num_accepted

    def note_nan(self) -> None:
        """Warn the stores that a block which is freed before the next step may hold a NaN."""
        self._freed_nan = True

    def unpin(self) -> None:
        """Release the sources of earlier copies. Call it once the device has made those copies."""
        self.release(self._pinned)
        self._pinned = []

    def take_changes(self) -> BlockChanges:
        """Return what the stores must do to catch up since the last call."""
        live_blocks = self._blocks.keys()
        grown = [table for table in self._grown if live_blocks >= set(blocks_of(table))]
        copies = [copy for copy in self._copies if copy.target in live_blocks]
        commits = {slot: count for slot, count in self._commits.items() if slot in live_blocks}
        changes = BlockChanges(self._freed, grown, copies, {}, commits, self._freed_nan)
        self._freed_nan = False
        self._commits = {}
        self._freed = []
        self._grown = []
        self._copies = []
        return changes

    def _allocate(self, size_bytes: int) -> int:
        block_id = next(self._block_ids)
        self._blocks[block_id] = _Block(size_bytes)
        self.retain([block_id])
        return block_id

    def _change_refs(self, block_ids: Iterable[int], change: int, cached: bool) -> None:
        for block_id in block_ids:
            block = self._blocks[block_id]
            self._charge(block, -block.bytes)
            if cached:
                block.num_cached_refs += change
            else:
                block.num_running_refs += change
            self._charge(block, block.bytes)
            if not block.num_running_refs and not block.num_cached_refs:
                del self._blocks[block_id]
                self._freed.append(block_id)

    def _charge(self, block: _Block, size_bytes: int) -> None:
        """Add `size_bytes` to the total that `block` currently counts towards."""
        if block.num_running_refs:
            self.running_bytes += size_bytes
        elif block.num_cached_refs:
            self.cached_bytes += size_bytes
