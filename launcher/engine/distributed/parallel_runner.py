"""One rank's part of a pass, with the tensors that cross the links.

The host waits for every transfer. The ring moves an array on a CPU stream, and a GPU that was left
to wait for that would spin in a kernel.
"""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from launcher.engine.distributed.staging import Staging
from launcher.engine.model.runner import ForwardOutput, ModelRunner
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.errors import LaunchError

Tokens = Callable[[], list[int]]  # waits for all of a pass's


@dataclass
class ParallelRunner(ABC):
    runner: ModelRunner
    group: Any
    counts: Counter[str]

    def __post_init__(self) -> None:
        self._staging = Staging(self.runner.graph_runner)

    @property
    def stores(self) -> list[str]:
        return [type(store).__name__ for store in self.runner.stores]

    @staticmethod
    def alone(compiles: bool) -> AbstractContextManager[None]:
        """Around the loading and the trials, which each rank does by itself."""
        return nullcontext()

    def link(self) -> None:  # noqa: B027
        """The trials are over."""

    def check_suits(self, stores: list[str], rank: str) -> None:  # noqa: B027
        """Raise unless it can work with a rank that has such stores."""

    @abstractmethod
    def run(self, work: Sequence[ScheduledSeq], tokens: Tokens) -> ForwardOutput:
        """All of the work wants logits, or none of it does."""


class PipelineRunner(ParallelRunner):
    """Hidden states go from each rank to the one below it."""

    def run(self, work: Sequence[ScheduledSeq], tokens: Tokens) -> ForwardOutput:
        if not (rank := self.group.rank()):
            return self._forward(work, tokens)
        hidden, unsettled = self._forward([w._replace(wants_logits=True) for w in work], tokens)
        assert hidden is not None
        self._send(self._staging.to_host(hidden), rank - 1)
        mx.eval(unsettled)
        return ForwardOutput(None, [])

    def _send(self, data: mx.array, rank: int) -> None:
        mx.eval(mx.distributed.send(data, rank, group=self.group))

    def _forward(self, work: Sequence[ScheduledSeq], tokens: Tokens) -> ForwardOutput:
        runner, count = self.runner, sum(each.length for each in work)
        if not (takes := runner.model.takes):
            if start := runner.ahead(work, mx.zeros(count, mx.uint32)):
                return ForwardOutput(start(np.array(tokens(), np.uint32)), [])
            return runner.forward(work, self._staging.tokens(tokens()))
        like = mx.zeros((count, math.prod(takes.shape)), takes.dtype)
        start = runner.ahead(work, like) if work[0].wants_logits else None
        data = self._receive(like.nbytes)
        if start:
            return ForwardOutput(start(np.asarray(data)), [])
        return runner.forward(
            work, self._staging.to_device(data).view(like.dtype).reshape(count, -1)
        )

    def _receive(self, size: int) -> mx.array:
        began = time.perf_counter_ns()
        data = mx.distributed.recv((size,), mx.uint8, self.group.rank() + 1, group=self.group)
        mx.async_eval(data)
        mx.synchronize(mx.cpu)
        waited = (time.perf_counter_ns() - began) // 1000
        self.counts.update(link_transfers=1, link_bytes=size, link_wait_microseconds=waited)
        return data


class TensorParallelRunner(ParallelRunner):
    """Every rank evaluates the same graph, so that their sums meet in the same order."""

    @staticmethod
    @contextmanager
    def alone(compiles: bool) -> Iterator[None]:
        """A function that was compiled now would go on leaving the other ranks out of its sums."""
        mx.disable_compile()
        yield
        if compiles:
            mx.enable_compile()

    def link(self) -> None:
        ranks = self.runner.model.ranks
        ranks.group, ranks.counts = self.group, self.counts

    def check_suits(self, stores: list[str], rank: str) -> None:
        if stores != self.stores:
            raise LaunchError(
                f"A tensor split needs the same attention kernels everywhere, and {rank} has "
                "others than rank 0. Start every node with --no-paged-attention."
            )

    def run(self, work: Sequence[ScheduledSeq], tokens: Tokens) -> ForwardOutput:
        mx.eval(computed := self.runner.forward(work, self._staging.tokens(tokens())))
        return computed


PARTS: dict[str, type[ParallelRunner]] = {
    "pipeline": PipelineRunner,
    "tensor": TensorParallelRunner,
}
