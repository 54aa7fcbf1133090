"""Starting waiting requests, each on the longest prefix that is already there."""

from array import array
from dataclasses import dataclass, replace

from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.stats import Wait
from launcher.engine.protocol.step import BlockTable
from launcher.engine.scheduling.blocks import BlockManager, blocks_of, written_next
from launcher.engine.scheduling.disk.cache import DiskCache
from launcher.engine.scheduling.limits import Limits
from launcher.engine.scheduling.prefixes import entry_of, follow, snapshot_places
from launcher.engine.scheduling.prompt_cache import Match, PromptCache, round_down_to_step
from launcher.engine.scheduling.reservations import Reservations
from launcher.engine.scheduling.roster import Roster
from launcher.engine.scheduling.sequence import Sequence
from launcher.planning.shape import whole_pages

ANSWER_HEADROOM = 128  # answer tokens reserved at admission; the rest is reserved page by page


@dataclass
class Admission:
    limits: Limits
    room: Room
    roster: Roster
    blocks: BlockManager
    prompt_cache: PromptCache
    reservations: Reservations
    disk: DiskCache

    def admit(self, now: float) -> list[Sequence]:
        """Start requests in turn. One that does not fit keeps the later ones waiting too."""
        roster = self.roster
        places, earlier = self.limits.batch.parallel, set(roster.running)
        started: list[Sequence] = []
        for each in roster.in_turn():
            each.capacity = whole_pages(min(len(each.tokens) + ANSWER_HEADROOM, each.max_length))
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
                each.waits_for, each.answers, each.pace_from = None, False, (now, each.computed)
                started.append(each)
        return started

    def _begin(self, each: Sequence, earlier: set[Sequence], now: float) -> Wait | None:
        """Start it, or say what it waits for."""
        rewinds = self.room.costs.shape.rewinds
        may_wait = self.prompt_cache.limit_bytes and not each.scores
        if may_wait and follow(each, self._match(each), self.roster.running, rewinds):
            return "prefix"
        while not self._restores(each):
            if self._start(each):
                return None
            if self.disk.writes.make_way(now) or not self._take_row(each, earlier):
                return "memory"
        return "disk"

    def _is_held(self, each: Sequence, now: float) -> bool:
        """Whether it would not fit even alone, because memory is in use outside the engine."""
        needed, limit = self.reservations.alone_bytes(each), self.reservations.limit_bytes
        if needed <= limit:
            each.held_since = None
            return False
        each.held_since = now if each.held_since is None else each.held_since
        if now - each.held_since > self.limits.memory.max_wait:
            self.roster.fail(each, self.room.held_too_long(needed, limit, self.limits.memory))
        return True

    def _take_row(self, newcomer: Sequence, among: set[Sequence]) -> bool:
        if yielder := self.roster.yielder(newcomer, among):
            self.roster.pause(yielder)
        return yielder is not None

    def _match(self, each: Sequence) -> Match:
        reusable = each.tokens[: each.scored + 1] if each.scores else each.tokens
        others = [*map(entry_of, self.roster.running), *self.disk.writes.entries]
        return self.prompt_cache.match(reusable, each.request.cache_salt, others)

    def _restores(self, each: Sequence) -> bool:
        def fits(shared: BlockTable) -> bool:
            self.blocks.retain(blocks_of(shared))
            fit = self.reservations.fits([*self.roster.running, replace(each, table=shared)])
            self.blocks.release(blocks_of(shared))
            return fit

        return bool(self.disk.storage) and self.disk.restores(each, self._match(each), fits)

    def _start(self, each: Sequence) -> bool:
        match = self._match(each)
        if not self._claim(each, match):
            match = replace(match, table=self.blocks.empty, length=0, source=None)
            if self.roster.running or self.disk.holds_blocks or not self._claim(each, match):
                return False
        if each.key < 0:
            each.tokens = array("i", each.tokens)
            each.cached_tokens = round_down_to_step(match.length)
            self.roster.counts["prompt_cache_hits"] += bool(each.cached_tokens)
            self.roster.counts["reused_tokens"] += each.cached_tokens
        each.key, each.snapshot_at, each.restores = next(self.roster.serial), [], 0
        if self.prompt_cache.limit_bytes and not self.room.costs.shape.rewinds:
            each.snapshot_at = snapshot_places(each, match)
        self.roster.start(each)
        return True

    def _claim(self, each: Sequence, match: Match) -> bool:
        """Give it the prefix's blocks if that fits, with its own of those that it will write.

        Such a block is copied if another sequence runs on it. One that is only cached is copied
        while there is room, and is otherwise taken from the cache.
        """
        blocks, rows = self.blocks, [*self.roster.running, each]
        blocks.retain(blocks_of(match.table))
        each.table, each.computed = match.table, match.length
        written = written_next(match.table, match.length)

        def fits(copied: list[int]) -> bool:
            return self.reservations.fits(rows, more_cache_bytes=blocks.bytes_of(copied))

        in_use = [block for block in written.values() if blocks.runners(block) > 1]
        if not fits(in_use):
            blocks.release(blocks_of(match.table))
            each.table, each.computed = blocks.empty, 0
            return False
        self.prompt_cache.use(match)
        if not fits([block for block in written.values() if blocks.is_shared(block)]):
            self.prompt_cache.give_up({*written.values()} - {*in_use})
        shared = [pool for pool, block in written.items() if blocks.is_shared(block)]
        each.table = blocks.copy_last(match.table, shared)
        return True
