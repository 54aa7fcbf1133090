"""Which layers of a pipeline each node holds.

Of the splits with the longest context, it takes the one whose weights follow the budgets best.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

from launcher.planning.memory_estimate import MemoryEstimate, longest

_STEPS = 10**8  # in a node's whole budget
_MOST = 1000 * _STEPS


def partition_layers(fits: Sequence[MemoryEstimate]) -> list[slice]:
    """Each rank's segments. `fits` have the whole model on each node.

    Tokens enter at the last rank and leave at rank 0, which holds the head and samples.
    """
    whole = fits[0].model_spec
    count, short = len(whole.segments), fits[0].short_context

    @cache
    def part(rank: int, start: int, stop: int) -> MemoryEstimate:
        fit, shape = fits[rank], whole.part(whole.segments[start:stop])
        draft = fit.draft.model_spec if fit.draft else None
        return MemoryEstimate.of(fit.budget_bytes, fit.hardware, fit.settings, shape, draft)

    def shares(allows: Callable[[MemoryEstimate], bool]) -> list[slice]:
        """Each node takes all that it may, and leaves a segment for each of those after it."""

        def takes(rank: int, start: int, number: int) -> bool:
            return allows(part(rank, start, start + number))

        found, start = list[slice](), 0
        for rank in reversed(range(len(fits))):
            if not (taken := longest(count - rank - start, partial(takes, rank, start))):
                return []
            found.insert(0, slice(start, start + taken))
            start += taken
        return found if start == count else []

    context = longest(fits[0].context_limit, lambda n: bool(shares(lambda fit: fit.holds(n))))

    def within(steps: int, fit: MemoryEstimate) -> bool:
        """Where nothing fits, the split that comes nearest is shown."""
        most = steps * fit.budget_bytes // _STEPS
        if context < short:
            return fit.budget_bytes - fit.spare_bytes(short) <= most
        return fit.weights_bytes <= most and fit.holds(context)

    least = bisect_left(range(_MOST), True, key=lambda n: bool(shares(partial(within, n))))
    ends = [count * rank // len(fits) for rank in range(len(fits), -1, -1)]
    return shares(partial(within, least)) or list(map(slice, ends[1:], ends))
