"""Choose which layers of a pipeline each node holds.

Among the splits that allow the longest context, the one is chosen whose weights are most nearly
proportional to the nodes' budgets.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

from launcher.planning.memory_estimate import MemoryEstimate, longest

_STEPS_PER_BUDGET = 10**8  # the resolution at which a fraction of a node's budget is bisected
_MAX_STEPS = 1000 * _STEPS_PER_BUDGET


def partition_layers(estimates: Sequence[MemoryEstimate]) -> list[slice]:
    """Return each rank's slice of the model's segments.

    `estimates` has one entry for each node, made as if the node held the whole model. Tokens enter
    at the last rank and leave at rank 0, which holds the head and samples.
    """
    whole_spec = estimates[0].model_spec
    num_segments = len(whole_spec.segments)
    short_context = estimates[0].short_context

    @cache
    def part(rank: int, start: int, stop: int) -> MemoryEstimate:
        estimate = estimates[rank]
        part_spec = whole_spec.part(whole_spec.segments[start:stop])
        draft = estimate.draft.model_spec if estimate.draft else None
        return MemoryEstimate.of(
            estimate.budget_bytes, estimate.hardware, estimate.settings, part_spec, draft
        )

    def greedy_split(allows: Callable[[MemoryEstimate], bool]) -> list[slice]:
        """Give each node as many segments as `allows` accepts, leaving one for each later node.

        Return an empty list if that does not place every segment.
        """

        def takes(rank: int, start: int, length: int) -> bool:
            return allows(part(rank, start, start + length))

        slices: list[slice] = []
        start = 0
        for rank in reversed(range(len(estimates))):
            num_taken = longest(num_segments - rank - start, partial(takes, rank, start))
            if not num_taken:
                return []
            slices.insert(0, slice(start, start + num_taken))
            start += num_taken
        return slices if start == num_segments else []

    def can_serve(length: int) -> bool:
        return bool(greedy_split(lambda estimate: estimate.holds(length)))

    context = longest(estimates[0].context_limit, can_serve)

    def within(steps: int, estimate: MemoryEstimate) -> bool:
        """Return whether a node holds `context`, with weights within a fraction of its budget.

        If no split fits at all, the node's whole need is compared instead, so that the error
        describes the split that comes nearest.
        """
        limit_bytes = steps * estimate.budget_bytes // _STEPS_PER_BUDGET
        if context < short_context:
            return estimate.budget_bytes - estimate.spare_bytes(short_context) <= limit_bytes
        return estimate.weights_bytes <= limit_bytes and estimate.holds(context)

    def has_split(steps: int) -> bool:
        return bool(greedy_split(partial(within, steps)))

    min_steps = bisect_left(range(_MAX_STEPS), True, key=has_split)
    ends = [num_segments * rank // len(estimates) for rank in range(len(estimates), -1, -1)]
    even_split = list(map(slice, ends[1:], ends))
    return greedy_split(partial(within, min_steps)) or even_split
