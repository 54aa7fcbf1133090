"""Starting waiting requests, each on the longest prefix that is already there."""

from array import array
from dataclasses import dataclass, replace

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.scheduler_output import BlockTable
from launcher.engine.protocol.stats import Wait
from launcher.engine.scheduling.blocks import BlockManager, blocks_of, written_next
from launcher.engine.scheduling.config import SchedulerConfig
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

ANSWER_HEADROOM = 128  # answer tokens reserved at admission; the rest is reserved page by page


@dataclass
class Admission:
    config: SchedulerConfig
    capacity: Capacity
    queue: RequestQueue
    blocks: BlockManager
    prompt_cache: PromptCache
    accountant: MemoryAccountant
    disk: DiskCache

    def admit(self, now: float) -> list[Sequence]:
        """Start requests in turn. One that does not fit keeps the later ones waiting too."""
        roster = self.queue
        places, earlier = self.config.batch.parallel, set(roster.running)
        started: list[Sequence] = []
        for each in roster.in_fair_order():
            each.num_reserved_tokens = whole_pages(
                min(len(each.tokens) + ANSWER_HEADROOM, each.max_length)
            )
            if self._is_held(each, now):
                each.waits_for = "other_programs"
            elif len(roster.running) >= places and not self._take_row(each, earlier):
                each.waits_for = "row"
                break
            elif waits_for := self._begin(each, earlier, now):
                each.waits_for = waits_for
                if waits_for == "memory":
                    break
                places -= 1  # it keeps its place, and later requests may take the others
            else:
                each.waits_for, each.is_decoding, each.pace_from = (
                    None,
                    False,
                    (now, each.num_computed_tokens),
                )
                started.append(each)
        return started

    def _begin(self, each: Sequence, earlier: set[Sequence], now: float) -> Wait | None:
        """Start it, or say what it waits for."""
        rewinds = self.capacity.costs.model_spec.is_trimmable
        may_wait = self.prompt_cache.limit_bytes and not each.needs_prompt_logprobs
        if may_wait and waits_for_shared_prefix(
            each, self._match(each), self.queue.running, rewinds
        ):
            return "prefix"
        while not self._restores(each):
            if self._start(each):
                return None
            if self.disk.writes.make_way(now) or not self._take_row(each, earlier):
                return "memory"
        return "disk"

    def _is_held(self, each: Sequence, now: float) -> bool:
        """Whether it would not fit even alone, because memory is in use outside the engine."""
        needed, limit = self.accountant.alone_bytes(each), self.accountant.limit_bytes
        if needed <= limit:
            each.held_since = None
            return False
        each.held_since = now if each.held_since is None else each.held_since
        if now - each.held_since > self.config.memory.max_wait:
            self.queue.fail(each, self.capacity.held_too_long(needed, limit, self.config.memory))
        return True

    def _take_row(self, newcomer: Sequence, among: set[Sequence]) -> bool:
        if yielder := self.queue.preemption_victim(newcomer, among):
            self.queue.preempt(yielder)
        return yielder is not None

    def _match(self, each: Sequence) -> PrefixMatch:
        reusable = (
            each.tokens[: each.num_prompt_logprobs + 1]
            if each.needs_prompt_logprobs
            else each.tokens
        )
        others = [*map(cache_entry_of, self.queue.running), *self.disk.writes.entries]
        return self.prompt_cache.match(reusable, each.request.cache_salt, others)

    def _restores(self, each: Sequence) -> bool:
        def fits(shared: BlockTable) -> bool:
            self.blocks.retain(blocks_of(shared))
            fit = self.accountant.fits([*self.queue.running, replace(each, block_table=shared)])
            self.blocks.release(blocks_of(shared))
            return fit

        return bool(self.disk.storage) and self.disk.restores(each, self._match(each), fits)

    def _start(self, each: Sequence) -> bool:
        match = self._match(each)
        if not self._claim(each, match):
            match = replace(match, block_table=self.blocks.empty, length=0, source=None)
            if self.queue.running or self.disk.holds_blocks or not self._claim(each, match):
                return False
        if each.key < 0:
            each.tokens = array("i", each.tokens)
            each.cached_tokens = round_down_to_step(match.length)
            self.queue.counts["prompt_cache_hits"] += bool(each.cached_tokens)
            self.queue.counts["reused_tokens"] += each.cached_tokens
        each.key, each.snapshot_at, each.restores = next(self.queue.serial), [], 0
        if self.prompt_cache.limit_bytes and not self.capacity.costs.model_spec.is_trimmable:
            each.snapshot_at = snapshot_positions(each, match)
        self.queue.start(each)
        return True

    def _claim(self, each: Sequence, match: PrefixMatch) -> bool:
        """Give it the prefix's blocks if that fits, with its own of those that it will write.

        Such a block is copied if another sequence runs on it. One that is only cached is copied
        while there is room, and is otherwise taken from the cache.
        """
        blocks, rows = self.blocks, [*self.queue.running, each]
        blocks.retain(blocks_of(match.block_table))
        each.block_table, each.num_computed_tokens = match.block_table, match.length
        written = written_next(match.block_table, match.length)

        def fits(copied: list[int]) -> bool:
            return self.accountant.fits(rows, more_cache_bytes=blocks.bytes_of(copied))

        in_use = [block for block in written.values() if blocks.runners(block) > 1]
        if not fits(in_use):
            blocks.release(blocks_of(match.block_table))
            each.block_table, each.num_computed_tokens = blocks.empty, 0
            return False
        self.prompt_cache.use(match)
        if not fits([block for block in written.values() if blocks.is_shared(block)]):
            self.prompt_cache.evict_blocks({*written.values()} - {*in_use})
        shared = [pool for pool, block in written.items() if blocks.is_shared(block)]
        each.block_table = blocks.copy_on_write(match.block_table, shared)
        return True
