"""Admission: starting waiting sequences, each from the longest prefix that is already cached."""

from array import array
from dataclasses import dataclass, replace

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.scheduler_output import BlockTable
from launcher.engine.protocol.stats import Wait
from launcher.engine.scheduling.blocks import BlockManager, blocks_of, written_next
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.image_tokens import MIN_KEY_TOKENS, image_across
from launcher.engine.scheduling.kv_offload.cache import DiskCache
from launcher.engine.scheduling.memory_accountant import MemoryAccountant
from launcher.engine.scheduling.prefixes import (
    cache_entry_of,
    snapshot_positions,
    waits_for_shared_prefix,
)
from launcher.engine.scheduling.prompt_cache import PrefixMatch, PromptCache, round_down_to_step
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import whole_pages

# Completion tokens that are reserved at admission. The rest are reserved a page at a time.
DECODE_HEADROOM_TOKENS = 128


@dataclass
class Admission:
    """Decides which waiting sequences start, and records what the others are waiting for."""

    config: SchedulerConfig
    capacity: Capacity
    queue: RequestQueue
    blocks: BlockManager
    prompt_cache: PromptCache
    accountant: MemoryAccountant
    disk: DiskCache

    def admit(self, now: float) -> list[Sequence]:
        """Start waiting sequences in fair order, and return those that started.

        A sequence that lacks memory or a place in the batch blocks the ones behind it.
        """
        queue = self.queue
        max_running = self.config.batch.parallel
        preemptible = set(queue.running)  # a sequence that starts now is not preempted at once
        started: list[Sequence] = []
        for seq in queue.in_fair_order():
            seq.num_reserved_tokens = whole_pages(
                min(len(seq.tokens) + DECODE_HEADROOM_TOKENS, seq.max_length)
            )
            if self._waits_for_other_programs(seq, now):
                seq.waits_for = "other_programs"
                continue
            if len(queue.running) >= max_running and not self._preempt_for(seq, preemptible):
                seq.waits_for = "row"
                break
            seq.waits_for = self._start_or_wait(seq, preemptible, now)
            if seq.waits_for == "memory":
                break
            if seq.waits_for:
                max_running -= 1  # keep its place in the batch; later sequences may take the others
            else:
                seq.is_decoding = False
                seq.phase_start = (now, seq.num_computed_tokens)
                started.append(seq)
        return started

    def _start_or_wait(self, seq: Sequence, preemptible: set[Sequence], now: float) -> Wait | None:
        """Start `seq` and return None, or return what it has to wait for."""
        is_trimmable = self.capacity.costs.model_spec.is_trimmable
        may_wait = self.prompt_cache.limit_bytes and not seq.needs_prompt_logprobs
        if may_wait and waits_for_shared_prefix(
            seq, self._match(seq), self.queue.running, is_trimmable
        ):
            return "prefix"
        while not self._waits_for_disk(seq):
            if self._try_start(seq):
                return None
            writes_will_free_memory = self.disk.writes.note_memory_wait(now)
            if writes_will_free_memory or not self._preempt_for(seq, preemptible):
                return "memory"
        return "disk"

    def _waits_for_other_programs(self, seq: Sequence, now: float) -> bool:
        """Return whether other programs use so much memory that `seq` would not fit even alone.

        Fail the request once that has lasted for `memory.max_wait`.
        """
        needed_bytes = self.accountant.alone_bytes(seq)
        limit_bytes = self.accountant.solo_limit_bytes
        if needed_bytes <= limit_bytes:
            seq.held_since = None
            return False
        if seq.held_since is None:
            seq.held_since = now
        if now - seq.held_since > self.config.memory.max_wait:
            failure = self.capacity.held_too_long(needed_bytes, limit_bytes, self.config.memory)
            self.queue.fail(seq, failure)
        return True

    def _preempt_for(self, newcomer: Sequence, preemptible: set[Sequence]) -> bool:
        """Preempt one sequence for `newcomer` if fairness allows it. Return whether it did."""
        victim = self.queue.preemption_victim(newcomer, preemptible)
        if victim:
            self.queue.preempt(victim)
        return victim is not None

    def _match(self, seq: Sequence) -> PrefixMatch:
        """Find the longest prefix in the prompt cache, a running sequence or a pending write."""
        tokens = seq.cache_tokens
        if seq.needs_prompt_logprobs:  # no logits are cached, so the rest must be computed
            tokens = tokens[: seq.num_prompt_logprobs + 1]
        unindexed = [*map(cache_entry_of, self.queue.running), *self.disk.writes.entries]
        match = self.prompt_cache.match(tokens, seq.request.cache_salt, unindexed)
        item = image_across(seq.request.mm_items, match.length)
        if item and match.length < item.offset + MIN_KEY_TOKENS:
            before_image = tokens[: item.offset + 1]
            return self.prompt_cache.match(before_image, seq.request.cache_salt, unindexed)
        return match

    def _waits_for_disk(self, seq: Sequence) -> bool:
        """Return whether `seq` should wait for a longer prefix to be restored from disk."""

        def fits(shared_table: BlockTable) -> bool:
            self.blocks.retain(blocks_of(shared_table))
            candidate = replace(seq, block_table=shared_table)
            does_fit = self.accountant.fits([*self.queue.running, candidate])
            self.blocks.release(blocks_of(shared_table))
            return does_fit

        return bool(self.disk.storage) and self.disk.waits_for_restore(seq, self._match(seq), fits)

    def _try_start(self, seq: Sequence) -> bool:
        """Move `seq` to the running list if it fits, and return whether it did.

        If nothing else holds memory, a sequence that does not fit with its cached prefix is tried
        without it.
        """
        match = self._match(seq)
        if not self._attach_prefix(seq, match):
            match = replace(match, block_table=self.blocks.empty, length=0, source=None)
            if self.queue.running or self.disk.holds_blocks or not self._attach_prefix(seq, match):
                return False
        if not seq.has_started:
            seq.tokens = array("i", seq.tokens)  # a copy, since requests may share one prompt
            # An exact count would let a client confirm a guess at another's prompt token by token.
            seq.cached_tokens = round_down_to_step(match.length)
            self.queue.counts["prompt_cache_hits"] += 1 if seq.cached_tokens else 0
            self.queue.counts["reused_tokens"] += seq.cached_tokens
        seq.key = next(self.queue.serial)  # the executor keeps its state for this run by it
        seq.snapshot_at = []
        seq.num_restores = 0
        if self.prompt_cache.limit_bytes and not self.capacity.costs.model_spec.is_trimmable:
            seq.snapshot_at = snapshot_positions(seq, match)
        self.queue.start(seq)
        return True

    def _attach_prefix(self, seq: Sequence, match: PrefixMatch) -> bool:
        """Attach the cached prefix to `seq`, copying any shared block that it will write.

        Return False if that does not fit. A block that another running sequence uses must be
        copied. One that is only cached is copied if memory allows; otherwise its entries are
        evicted, and `seq` takes the block over. If memory allows, a short prefix that a running
        sequence reads is copied whole: see `Costs.copied_prefix_tokens`.
        """
        blocks = self.blocks
        running = [*self.queue.running, seq]
        blocks.retain(blocks_of(match.block_table))
        seq.block_table = match.block_table
        seq.num_computed_tokens = match.length
        written = written_next(match.block_table, match.length)

        def fits(copied: list[int]) -> bool:
            return self.accountant.fits(running, more_cache_bytes=blocks.bytes_of(copied))

        in_use = [block for block in written.values() if blocks.num_running_refs(block) > 1]
        if not fits(in_use):
            blocks.release(blocks_of(match.block_table))
            seq.block_table = blocks.empty
            seq.num_computed_tokens = 0
            return False
        self.prompt_cache.record_hit(match)
        if not fits([block for block in written.values() if blocks.is_shared(block)]):
            self.prompt_cache.evict_blocks(set(written.values()) - set(in_use))
        copied = [block for block in written.values() if blocks.is_shared(block)]
        if match.length <= self.capacity.costs.copied_prefix_tokens:
            prefix = list(blocks_of(match.block_table))
            if any(blocks.num_running_refs(block) > 1 for block in prefix) and fits(prefix):
                copied = prefix
        seq.block_table = blocks.copy_on_write(match.block_table, copied)
        return True
