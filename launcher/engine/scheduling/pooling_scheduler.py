"""Choose the texts of a pooling model's next step: those of similar length, from any request.

HTTP requests take turns, so a query is not kept waiting behind an indexing job. The longest text of
the request whose turn it is starts the batch, and its neighbours by length fill it.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import NamedTuple

from launcher.engine.protocol.request import Request

_PADDING_DIVISOR = 8  # at most 1/8 of a full step's tokens pad texts to the longest of them
_MIN_BUCKET = 16


@dataclass(eq=False)
class PoolingJob:
    """One request's texts, and the outputs of those that have run."""

    request: Request
    arrival: int  # counts up
    outputs: list[bytes] = field(default_factory=list)  # by text; empty until it has run
    unscheduled: list["Text"] = field(default_factory=list)  # the longest is last
    num_read_tokens: int = 0
    held_since: float | None = None  # when other programs' memory first kept it from running

    @property
    def is_finished(self) -> bool:
        return self.num_read_tokens == len(self.request.prompt)


class Text(NamedTuple):
    """One text of a request. Texts sort by length, and the first three fields are unique."""

    length: int
    arrival: int
    position: int  # among its request's texts
    start: int  # in its request's tokens
    job: PoolingJob


class PoolingBatch(NamedTuple):
    """The texts of one step, and the shape to which they are padded."""

    texts: list[Text]
    num_rows: int
    length: int


@dataclass(frozen=True)
class BatchLimits:
    """The limits on a step's shape."""

    max_texts: int
    max_tokens: int  # with padding; a longer text runs alone
    max_length: int
    rounds_shapes: bool  # set where each new shape costs a compilation

    def shape(self, num_texts: int, length: int) -> tuple[int, int]:
        """Return the padded shape of a step.

        Rounded shapes have four lengths in each octave, and a power of four of rows or a full step.
        """
        if not self.rounds_shapes:
            return num_texts, length
        multiple = max(2 ** ((length - 1).bit_length() - 3), _MIN_BUCKET)
        length = min(-(-length // multiple) * multiple, self.max_length)
        max_rows = min(self.max_tokens // length, self.max_texts)
        num_rows = 4 ** -(-(num_texts - 1).bit_length() // 2)
        return max(min(num_rows, max_rows), num_texts), length

    def shapes(self, longest: int) -> list[tuple[int, int]]:
        """Return every shape of a step whose texts have at most `longest` tokens."""
        lengths = {self.shape(1, length)[1] for length in range(1, longest + 1)}
        shapes = {
            self.shape(num_texts, length)
            for length in lengths
            for num_texts in range(1, max(min(self.max_tokens // length, self.max_texts), 1) + 1)
        }
        return sorted(shapes)


class PoolingScheduler:
    """Holds the waiting texts of all requests, sorted by length."""

    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        self.jobs: dict[int, PoolingJob] = {}  # by request id, in the order of their next turns
        self._texts: list[Text] = []
        self._arrivals = count()

    def add(self, request: Request) -> None:
        assert request.pooling
        lengths = request.pooling.lengths
        job = PoolingJob(request, next(self._arrivals), [b""] * len(lengths))
        starts = accumulate(lengths, initial=0)
        job.unscheduled = sorted(
            Text(length, job.arrival, position, start, job)
            for position, (length, start) in enumerate(zip(lengths, starts, strict=False))
        )
        self.jobs[request.id] = job
        self._texts += job.unscheduled
        self._texts.sort()

    def remove(self, request_id: int) -> None:
        """Forget a request that has finished, failed or been cancelled."""
        job = self.jobs.pop(request_id, None)
        if job and job.unscheduled:
            self._texts = [text for text in self._texts if text.job is not job]
            job.unscheduled.clear()  # its texts refer to it, and a cycle would be freed late

    def schedule(self, job: PoolingJob, fits: Callable[[int, int], bool]) -> PoolingBatch:
        """Take the next batch, which has `job`'s longest text, and end that request's turn.

        `fits` says whether there is memory for a shape. The longest text is taken regardless.
        """
        start = bisect_left(self._texts, job.unscheduled[-1][:3])
        stop = start + 1
        num_tokens = self._texts[start].length
        while True:
            if start and self._allows(start - 1, stop, num_tokens, start - 1, fits):
                start -= 1
                num_tokens += self._texts[start].length
            elif stop < len(self._texts) and self._allows(start, stop + 1, num_tokens, stop, fits):
                num_tokens += self._texts[stop].length
                stop += 1
            else:
                break
        texts = self._texts[start:stop]
        del self._texts[start:stop]
        for text in texts:
            del text.job.unscheduled[bisect_left(text.job.unscheduled, text[:3])]
        self._end_turn(job)
        return PoolingBatch(texts, *self.limits.shape(len(texts), texts[-1].length))

    def _allows(
        self, start: int, stop: int, num_tokens: int, added: int, fits: Callable[[int, int], bool]
    ) -> bool:
        """Return whether a run of texts may be a batch. `num_tokens` lacks the text `added`."""
        limits = self.limits
        num_texts = stop - start
        longest = self._texts[stop - 1].length
        num_padding = num_texts * longest - num_tokens - self._texts[added].length
        num_rows, length = limits.shape(num_texts, longest)
        return (
            num_texts <= limits.max_texts
            and num_rows * length <= limits.max_tokens
            and num_padding <= limits.max_tokens // _PADDING_DIVISOR
            and fits(num_rows, length)
        )

    def _end_turn(self, job: PoolingJob) -> None:
        """Move all parts of `job`'s HTTP request to the back, keeping their order."""
        group = job.request.group
        for request_id, other in list(self.jobs.items()):
            if other is job or (group is not None and other.request.group == group):
                self.jobs[request_id] = self.jobs.pop(request_id)
