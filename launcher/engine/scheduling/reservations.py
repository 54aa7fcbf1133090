"""Finding memory for the running sequences as they grow, before any waiting one is admitted."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.kv_offload.cache import DiskCache
from launcher.engine.scheduling.memory_accountant import MemoryAccountant
from launcher.engine.scheduling.prefixes import cache_entry_of
from launcher.engine.scheduling.prompt_cache import PromptCache
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import RECURRENT_STATE, whole_pages


@dataclass(frozen=True)
class Reservations:
    """Reserves the running sequences' next pages and takes their snapshots.

    Transfers to and from disk give way to both.
    """

    queue: RequestQueue
    blocks: BlockManager
    prompt_cache: PromptCache
    accountant: MemoryAccountant
    disk: DiskCache

    def reserve_next_pages(self, lookahead: Callable[[Sequence], int]) -> None:
        """Reserve a page for each sequence that needs one; preempt the youngest until all fit.

        `lookahead` gives the tokens beyond its next that a sequence needs pages for.
        """
        running = self.queue.running
        has_grown = False
        for seq in running:
            seq.block_table = self.blocks.remove_skipped_blocks(
                seq.block_table, seq.num_computed_tokens
            )
            num_needed_tokens = whole_pages(seq.num_computed_tokens + 1 + lookahead(seq))
            if num_needed_tokens > seq.num_reserved_tokens:
                seq.num_reserved_tokens = num_needed_tokens
                has_grown = True
        # Unless a reservation grew, one sequence keeps running, so that memory pressure from other
        # programs does not throw its work away.
        min_running = 0 if has_grown else 1
        while not self._drop_transfers_to_fit() and len(running) > min_running:
            self.queue.preempt(running[-1])

    def take_snapshots(self) -> None:
        """Cache the state of each sequence whose snapshot is due, if memory allows.

        The entry shares the pages. The slot is copied, since the sequence keeps changing it.
        """
        for seq in self.queue.running:
            if not seq.snapshot_due:
                continue
            del seq.snapshot_at[0]
            entry = cache_entry_of(seq, is_snapshot=True)
            slots = entry.block_table.get(RECURRENT_STATE, ())
            if self._drop_transfers_to_fit(self.blocks.bytes_of(slots)):
                block_table = self.blocks.copy_slot(entry.block_table)
                self.prompt_cache.insert(replace(entry, block_table=block_table))
                self.blocks.release(block_table.get(RECURRENT_STATE, ()))

    def _drop_transfers_to_fit(self, more_cache_bytes: int = 0) -> bool:
        """Abandon disk transfers until the running sequences fit. Return whether they do."""
        while not self.accountant.fits(self.queue.running, None, more_cache_bytes):
            if not self.disk.drop_transfer():
                return False
        return True
