"""Who runs and who waits, and whose turn it is.

The choices of one HTTP request are a group. Groups share the rows equally, and take turns for them.
"""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from launcher.engine.protocol.request import EngineOutput, Failure
from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.engine.scheduling.prefixes import cache_entry_of
from launcher.engine.scheduling.prompt_cache import PromptCache
from launcher.engine.scheduling.sequence import Sequence


class RequestQueue:
    def __init__(self, blocks: BlockManager, prompt_cache: PromptCache) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # in order of arrival
        self.failures: list[EngineOutput] = []
        self.counts: Counter[str] = Counter()
        self.serial = count()
        self._blocks, self._prompt_cache = blocks, prompt_cache

    def in_fair_order(self) -> Iterator[Sequence]:
        """The waiting, from the group with the fewest rows. Each that is given counts as a row."""
        rows = Counter(each.group for each in self.running)
        queue = [(rows[each.group], each.turn, each.arrival, each) for each in self.waiting]
        heapify(queue)
        while queue:
            known, turn, arrival, each = heappop(queue)
            if known < rows[each.group]:
                heappush(queue, (rows[each.group], turn, arrival, each))
            else:
                rows[each.group] += 1
                yield each

    def preemption_victim(self, newcomer: Sequence, among: Collection[Sequence]) -> Sequence | None:
        """The row that a group without any may take: the youngest of the group with the most."""
        rows = Counter(each.group for each in self.running)
        spare = [each for each in self.running if rows[each.group] > 1 and each in among]
        if rows[newcomer.group] or not spare:
            return None
        return max(spare, key=lambda each: (rows[each.group], each.arrival))

    def start(self, each: Sequence) -> None:
        self.waiting.remove(each)
        insort(self.running, each, key=lambda other: other.arrival)

    def finish(self, each: Sequence) -> None:
        """Its group has had a turn, so the rest of it goes to the back of the queue."""
        self._stop(each)
        turn, group = next(self.serial), each.group
        for other in self.waiting:
            if other.group == group:
                other.turn = turn

    def preempt(self, each: Sequence) -> None:
        self.requeue(each)
        self.counts["pauses"] += 1

    def requeue(self, each: Sequence) -> None:
        """It goes on later, from whatever the prompt cache still holds of it."""
        self._stop(each)
        self.waiting.append(each)

    def fail(self, each: Sequence, failure: Failure) -> None:
        if each in self.waiting:
            self.waiting.remove(each)
        self.failures.append(EngineOutput(each.request.id, failure=failure))

    def _stop(self, each: Sequence) -> None:
        self.running.remove(each)
        self._prompt_cache.insert(cache_entry_of(each))
        self._blocks.release(blocks_of(each.block_table))
        each.block_table, each.num_computed_tokens = self._blocks.empty, 0
        if each.matcher:
            each.matcher.close()
            each.matcher = None
