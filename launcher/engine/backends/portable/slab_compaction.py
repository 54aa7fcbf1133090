"""Deciding which pages to move, so that rows of like length take one call of attention.

A move is made once the steps that it would have sped up have lost about as much as it costs. So no
order of arrivals makes moves take over.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.engine.backends.portable.slab_layout import (
    PageRun,
    Slab,
    SlabLayout,
    are_alike,
    by_length,
    shapes_for,
)
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.memory.model_spec import PAGE_TOKENS, KVCacheGroup
from launcher.memory.padding import PADDING_SHARE

# What a step loses, in pages copied. These are estimates from the operations and bytes involved.
_CALL, _PIECE, _UNFUSED_PAGE, _IDLE_LANE = 1, 2, 1 / 8, 1 / 4
_NOTICE_TOKENS = 32  # a lane is made longer this many tokens before its row reaches the end


class SeqPages(NamedTuple):
    table: Sequence[int]
    grows: bool  # it will soon need another page

    @classmethod
    def at(cls, table: Sequence[int], position: int) -> "SeqPages":
        return cls(table, position + _NOTICE_TOKENS >= len(table) * PAGE_TOKENS)


class Move(NamedTuple):
    to: SlabLayout
    gain: float  # in each step
    copied_pages: int
    scratch_pages: int  # of the allowance, for the layer that is being moved


@dataclass
class SlabCompactor:
    now: SlabLayout
    rows: Sequence[SeqPages]
    pool: KVCacheGroup
    spare_pages: int
    epoch: int

    def __post_init__(self) -> None:
        self._users = Counter(page for row in self.rows for page in row.table if page != NULL_BLOCK)

    def best_move(self) -> Move | None:
        runs = [run for row in self.rows if (run := self._own_run(row)).pages]
        groups = by_length(runs)
        # Where padding is not to be had, a row is still put together: all of it, or its later part.
        for pages, _ in (run for run in runs if len(self._lanes(run.pages)) > 1):
            later = [page for page in pages if self._lanes([page]) != self._lanes(pages[:1])]
            groups += [[PageRun(pages, len(pages))], [PageRun(later, len(later))]]
        gains = [(self._loss(group), group) for group in groups]
        gains.sort(key=lambda g: (len(g[1]) == 1, -g[0] / sum(run.length for run in g[1])))
        moves = (
            self._afford(option, group, gain)
            for gain, group in gains
            if gain
            for option in self._options(group)
        )
        return next(filter(None, moves), None)

    def _own_run(self, row: SeqPages) -> PageRun:
        """The pages that another row reads too stay where they are."""
        pages = [page for page in row.table if self._users[page] == 1]
        length = len(pages) + row.grows
        if self.pool.window:
            length = min(length + (NULL_BLOCK in row.table), self.pool.most_pages(2**40, 1))
        return PageRun(pages, max(length, len(pages)))

    def _lanes(self, pages: Sequence[int]) -> set[tuple[Slab, int]]:
        return {self.now.places[page][:2] for page in pages}

    def _loss(self, group: list[PageRun]) -> float:
        loss, used = 0.0, dict[Slab, list[int]]()
        for run in group:
            slab, lane, _ = self.now.places[run.pages[-1]]
            used.setdefault(slab, []).append(lane)
            if pieces := len(self._lanes(run.pages)) - 1 + (run.length > slab.pages):
                loss += _PIECE * pieces + _UNFUSED_PAGE * run.length
        idle = sum(max(lanes) - min(lanes) + 1 for lanes in used.values()) - len(group)
        return loss + _CALL * (len(used) - 1) + _IDLE_LANE * idle * (idle > len(group))

    def _options(self, group: list[PageRun]) -> Iterator[SlabLayout]:
        """First into the slab that has most of the rows, which then stay as they are."""
        places, longest = self.now.places, max(run.length for run in group)
        home = Counter(places[run.pages[0]].slab for run in group).most_common(1)[0][0]
        if len(group) <= home.lanes <= 2 * len(group) and are_alike(longest, home.pages):
            outside = [r for r in group if {s for s, _ in self._lanes(r.pages)} != {home}]
            to = self.now.copy()
            to.remove(page for run in outside for page in run.pages)
            free = [n for n in range(home.lanes) if not self._is_read(to, home, n)]
            if 0 < len(outside) <= len(free):
                to.set_apart(home, free[: len(outside)], self.epoch)
                for run, lane in zip(outside, free, strict=False):
                    to.lay(run.pages, home, lane)
                yield to
        for lanes, pages in shapes_for(group):
            to, slab = self.now.copy(), Slab(self.epoch, group[0].pages[0], lanes, pages)
            to.remove(page for run in group for page in run.pages)
            for lane, run in enumerate(group):
                to.lay(run.pages, slab, lane)
            yield to

    def _is_read(self, arrangement: SlabLayout, slab: Slab, lane: int) -> bool:
        return any(page in self._users for page in arrangement.lane(slab, lane).values())

    def _afford(self, to: SlabLayout, group: list[PageRun], gain: float) -> Move | None:
        """Take the padding out of what the rows leave behind, and out of idle slabs if need be."""
        now, own = self.now, [page for run in group for page in run.pages]
        homes = {to.places[page].slab for page in own}
        for slab in ({slab for slab, _ in self._lanes(own)} - homes) & to.slabs.keys():
            busy = slab.lanes > 1 and any(self._is_read(to, slab, n) for n in to.slabs[slab])
            if not busy and slab.size > (1 + PADDING_SHARE) * (slab.size - to.padding(slab)):
                to.set_apart(slab, list(to.slabs[slab]), self.epoch)
        while to.overhead > self.spare_pages:
            if not (idle := to.most_wasteful({to.places[page].slab for page in self._users})):
                return None
            to.set_apart(idle, list(to.slabs[idle]), self.epoch)
        copied = sum(place != now.places[page] for page, place in to.places.items())
        made = max(sum(slab.size for slab in to.slabs if slab not in now.slabs), copied)
        # Working memory has room for two layers of the longest row.
        scratch = to.one_layer(max(made - 2 * max(len(row.table) for row in self.rows), 0))
        fits = max(now.empty_pages, to.empty_pages) + scratch <= self.spare_pages
        return Move(to, gain, copied, scratch) if fits else None
