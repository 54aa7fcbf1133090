"""The waiting and running sequences, and the fair order in which the waiting ones start.

The sequences of one HTTP request (several, if `n` > 1) form a group. Groups get equal shares of the
batch, and take turns when it is full.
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
    """Moves sequences between waiting and running. One that stops leaves its state in the cache."""

    def __init__(self, blocks: BlockManager, prompt_cache: PromptCache) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # in order of arrival
        self.failures: list[EngineOutput] = []  # not yet passed on
        self.counts: Counter[str] = Counter()  # events, for the metrics
        self.serial = count()  # the source of each sequence's `arrival`, `turn` and `key`
        self._blocks = blocks
        self._prompt_cache = prompt_cache

    def in_fair_order(self) -> Iterator[Sequence]:
        """Yield the waiting sequences, each from the group that has the fewest running.

        A sequence counts as running once it has been yielded. Ties go by turn, then by arrival.
        """
        num_running = Counter(seq.group for seq in self.running)
        heap = [(num_running[seq.group], seq.turn, seq.arrival, seq) for seq in self.waiting]
        heapify(heap)
        while heap:
            count_when_pushed, turn, arrival, seq = heappop(heap)
            if count_when_pushed < num_running[seq.group]:
                heappush(heap, (num_running[seq.group], turn, arrival, seq))
            else:
                num_running[seq.group] += 1
                yield seq

    def preemption_victim(
        self, newcomer: Sequence, preemptible: Collection[Sequence]
    ) -> Sequence | None:
        """Choose a sequence to preempt for `newcomer`, if its group has none running.

        The victim is the newest sequence of the group that has the most. No group loses its last.
        """
        num_running = Counter(seq.group for seq in self.running)
        candidates = [
            seq for seq in self.running if num_running[seq.group] > 1 and seq in preemptible
        ]
        if num_running[newcomer.group] or not candidates:
            return None
        return max(candidates, key=lambda seq: (num_running[seq.group], seq.arrival))

    def start(self, seq: Sequence) -> None:
        self.waiting.remove(seq)
        insort(self.running, seq, key=lambda running_seq: running_seq.arrival)

    def finish(self, seq: Sequence) -> None:
        """Remove a finished sequence, and send the rest of its group to the back of the queue."""
        self._stop(seq)
        turn = next(self.serial)
        group = seq.group
        for waiting_seq in self.waiting:
            if waiting_seq.group == group:
                waiting_seq.turn = turn

    def preempt(self, seq: Sequence) -> None:
        """Requeue `seq` to free its memory or its place in the batch, and count the preemption."""
        self.requeue(seq)
        self.counts["pauses"] += 1

    def requeue(self, seq: Sequence) -> None:
        """Make `seq` wait again. It resumes from whatever the prompt cache still has of it."""
        self._stop(seq)
        self.waiting.append(seq)

    def fail(self, seq: Sequence, failure: Failure) -> None:
        """Report a failure, and drop `seq` if it is waiting. The caller finishes a running one."""
        if seq in self.waiting:
            self.waiting.remove(seq)
        self.failures.append(EngineOutput(seq.request.id, failure=failure))

    def _stop(self, seq: Sequence) -> None:
        """Take `seq` out of the batch, and hand its blocks to the prompt cache."""
        self.running.remove(seq)
        self._prompt_cache.insert(cache_entry_of(seq))
        self._blocks.release(blocks_of(seq.block_table))
        seq.block_table = self._blocks.empty
        seq.num_computed_tokens = 0
        if seq.matcher:
            seq.matcher.close()
            seq.matcher = None
