"""Choose how many tokens to draft, from the acceptance and the step times that are measured.

A deeper draft yields more tokens from a step and makes the step slower. By how much depends on the
text, the hardware and the batch, so the depth climbs towards the most tokens a second.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS

# With a sequence's last token, these fill the sizes that graphs are padded to.
_DEPTHS = (1, 2, 3, 5, 7, 11, 15)
_DECAY = 0.98  # of the acceptance counts in each step, so that they follow the text
_PRIOR_RATE = 0.75
_PRIOR_WEIGHT = 2
_PROBE_EVERY = 16  # steps; a neighbouring depth's time is measured again that often


class Acceptance:
    """Estimates the chance that each draft token is accepted, given that those before it were."""

    def __init__(self, max_depth: int) -> None:
        self._tried = [0.0] * max_depth
        self._accepted = [0.0] * max_depth

    def note(self, outcomes: Iterable[tuple[int, int]]) -> None:
        """Count one step, given each sequence's numbers of drafted and of accepted tokens."""
        self._tried = [count * _DECAY for count in self._tried]
        self._accepted = [count * _DECAY for count in self._accepted]
        for num_drafted, num_accepted in outcomes:
            for index in range(min(num_accepted + 1, num_drafted)):
                self._tried[index] += 1
                self._accepted[index] += index < num_accepted

    def tokens_per_step(self, depth: int) -> float:
        """Return the expected tokens of one sequence. A rare position leans on the one before."""
        rate = _PRIOR_RATE
        total = chance = 1.0
        for tried, accepted in zip(self._tried[:depth], self._accepted, strict=False):
            rate = (accepted + _PRIOR_WEIGHT * rate) / (tried + _PRIOR_WEIGHT)
            chance *= rate
            total += chance
        return total


@dataclass
class _Load:
    """What is known about batches of one size."""

    depths: list[int]  # those that such a batch may use, ascending
    best: int
    probe: int | None = None  # the depth that the next step tries in its place
    num_steps: int = 0
    seconds: dict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=3))
    )

    @property
    def neighbours(self) -> list[int]:
        index = self.depths.index(self.best)
        return [*self.depths[max(index - 1, 0) : index], *self.depths[index + 1 : index + 2]]


class DraftDepth:
    """Keeps the best depth for each batch size, and now and then tries the next one up or down."""

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._acceptance = Acceptance(max_depth)
        self._loads: dict[int, _Load] = {}

    def choose(self, num_seqs: int) -> int:
        """Return the depth for the next step of a batch, which must have room for a draft."""
        load = self._load(num_seqs)
        return load.probe or load.best

    def note(self, num_seqs: int, outcomes: list[tuple[int, int]], seconds: float) -> None:
        """Learn from a step, given each drafting sequence's drafted and accepted tokens."""
        self._acceptance.note(outcomes)
        load = self._load(num_seqs)
        depth = max(num_drafted for num_drafted, _ in outcomes)
        if seconds <= 0 or depth not in load.depths:
            return
        load.seconds[depth].append(seconds)
        load.num_steps += 1

        def speed(depth: int) -> float:
            return self._acceptance.tokens_per_step(depth) / median_low(load.seconds[depth])

        timed = [depth for depth in (load.best, *load.neighbours) if load.seconds[depth]]
        load.best = max(timed, key=speed, default=load.best)
        neighbours = load.neighbours
        load.probe = next((depth for depth in neighbours if not load.seconds[depth]), None)
        num_probes, steps_since = divmod(load.num_steps, _PROBE_EVERY)
        if neighbours and not (load.probe or steps_since):
            load.probe = neighbours[num_probes % len(neighbours)]

    def _load(self, num_seqs: int) -> _Load:
        if num_seqs not in self._loads:
            most = min(self._max_depth, MAX_CHECKED_TOKENS // num_seqs - 1)
            depths = [*(depth for depth in _DEPTHS if depth < most), most]
            self._loads[num_seqs] = _Load(depths, best=most)
        return self._loads[num_seqs]
