"""Run one rank's part of a forward pass, and exchange tensors with the other ranks.

The host waits for every transfer. MLX's ring backend moves an array on a CPU stream, and a GPU
that was left to wait for that stream would spin in a kernel.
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

GetTokens = Callable[[], list[int]]  # returns a pass's input tokens, and may wait for them


@dataclass
class ParallelRunner(ABC):
    """Wraps the runner of one rank's part of the model."""

    runner: ModelRunner
    group: Any  # MLX's distributed group
    counts: Counter[str]

    def __post_init__(self) -> None:
        self._staging = Staging(self.runner.graph_runner)

    @property
    def store_types(self) -> list[str]:
        """The class name of each KV store, which tells the attention kernels in use."""
        return [type(store).__name__ for store in self.runner.stores]

    @staticmethod
    def running_alone(compiles: bool) -> AbstractContextManager[None]:
        """Return the context for loading and profiling, which each rank does without the others."""
        return nullcontext()

    def connect(self) -> None:  # noqa: B027
        """Connect the model to the other ranks. Call this after `running_alone`."""

    def check_compatible(self, store_types: list[str], rank_name: str) -> None:  # noqa: B027
        """Raise if this rank is incompatible with another rank that has these `store_types`."""

    @abstractmethod
    def run(self, scheduled_seqs: Sequence[ScheduledSeq], get_tokens: GetTokens) -> ForwardOutput:
        """Run this rank's part of a pass. Either all sequences want logits, or none does."""


class PipelineRunner(ParallelRunner):
    """Pipeline parallelism: hidden states go from each rank to the one below, ending at rank 0."""

    def run(self, scheduled_seqs: Sequence[ScheduledSeq], get_tokens: GetTokens) -> ForwardOutput:
        rank = self.group.rank()
        if rank == 0:
            return self._forward(scheduled_seqs, get_tokens)
        # The "logits" of an earlier stage are its hidden states, which the next stage always needs.
        with_output = [scheduled._replace(wants_logits=True) for scheduled in scheduled_seqs]
        hidden, pending_state = self._forward(with_output, get_tokens)
        assert hidden is not None
        self._send(self._staging.to_host(hidden), rank - 1)
        mx.eval(pending_state)
        return ForwardOutput(None, [])

    def _send(self, data: mx.array, rank: int) -> None:
        mx.eval(mx.distributed.send(data, rank, group=self.group))

    def _forward(
        self, scheduled_seqs: Sequence[ScheduledSeq], get_tokens: GetTokens
    ) -> ForwardOutput:
        """Run this stage on tokens, if it is the first, or on the previous stage's hidden states.

        A captured graph is set up before the input is awaited, so that the two overlap.
        """
        runner = self.runner
        num_tokens = sum(scheduled.length for scheduled in scheduled_seqs)
        input_spec = runner.model.takes
        if not input_spec:
            if launch := runner.ahead(scheduled_seqs, mx.zeros(num_tokens, mx.uint32)):
                return ForwardOutput(launch(np.array(get_tokens(), np.uint32)), [])
            return runner.forward(scheduled_seqs, self._staging.upload_tokens(get_tokens()))
        placeholder = mx.zeros((num_tokens, math.prod(input_spec.shape)), input_spec.dtype)
        launch = (
            runner.ahead(scheduled_seqs, placeholder) if scheduled_seqs[0].wants_logits else None
        )
        data = self._receive(placeholder.nbytes)
        if launch:
            return ForwardOutput(launch(np.asarray(data)), [])
        return runner.forward(
            scheduled_seqs,
            self._staging.to_device(data).view(placeholder.dtype).reshape(num_tokens, -1),
        )

    def _receive(self, num_bytes: int) -> mx.array:
        """Wait for the previous stage's hidden states, and return them as raw bytes."""
        start_ns = time.perf_counter_ns()
        data = mx.distributed.recv((num_bytes,), mx.uint8, self.group.rank() + 1, group=self.group)
        mx.async_eval(data)
        mx.synchronize(mx.cpu)
        wait_microseconds = (time.perf_counter_ns() - start_ns) // 1000
        self.counts.update(
            link_transfers=1, link_bytes=num_bytes, link_wait_microseconds=wait_microseconds
        )
        return data


class TensorParallelRunner(ParallelRunner):
    """Tensor parallelism: all ranks evaluate the same graph, so their all-reduces match up."""

    @staticmethod
    @contextmanager
    def running_alone(compiles: bool) -> Iterator[None]:
        """Turn `mx.compile` off while the rank runs alone.

        A function that was traced now would keep skipping its all-reduce after the ranks connect.
        """
        mx.disable_compile()
        yield
        if compiles:
            mx.enable_compile()

    def connect(self) -> None:
        ranks = self.runner.model.ranks
        ranks.group = self.group
        ranks.counts = self.counts

    def check_compatible(self, store_types: list[str], rank_name: str) -> None:
        if store_types != self.store_types:
            raise LaunchError(
                f"A tensor split needs the same attention kernels everywhere, and {rank_name} "
                "has others than rank 0. Start every node with --no-paged-attention."
            )

    def run(self, scheduled_seqs: Sequence[ScheduledSeq], get_tokens: GetTokens) -> ForwardOutput:
        output = self.runner.forward(scheduled_seqs, self._staging.upload_tokens(get_tokens()))
        mx.eval(output)
        return output


RUNNERS_BY_SPLIT: dict[str, type[ParallelRunner]] = {
    "pipeline": PipelineRunner,
    "tensor": TensorParallelRunner,
}
