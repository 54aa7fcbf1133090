"""Rank 0's handle on the other ranks: it sends them steps, and receives their memory limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from launcher.engine.distributed import wire
from launcher.engine.distributed.control_channel import ControlChannel
from launcher.engine.distributed.parallel_runner import ParallelRunner
from launcher.engine.model.runner import ForwardOutput
from launcher.engine.protocol.scheduler_output import ScheduledSeq, SchedulerOutput
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS


@dataclass
class WorkerGroup:
    """The workers are ranks 1 and up. Each runs a `RankWorker`."""

    channels: Sequence[ControlChannel]  # one for each worker, in rank order
    parallel_runner: ParallelRunner  # rank 0's
    on_wait: Callable[[], None]  # called repeatedly while a worker's reply is awaited

    def __post_init__(self) -> None:
        self.scales: Sequence[float] = ()  # the scheduler's bytes per real byte of each worker
        self._ceilings: dict[int, wire.Ceiling] = {}
        self._num_announced = 0  # passes sent to the workers that rank 0 has yet to run

    def measure(self) -> list[wire.Measured]:
        """Make every worker drop all state and measure its capacity. Wait for any still loading."""
        for channel in self.channels:
            channel.send(wire.Measure())
        self._ceilings = {}
        measurements = []
        for channel in self.channels:
            while not isinstance(reply := channel.receive(POLL_SECONDS), wire.Measured):
                self.on_wait()
            measurements.append(reply)
        return measurements

    def ceilings(self) -> list[wire.Ceiling]:
        """Return each worker's latest memory ceiling, scaled to the scheduler's bytes."""
        for index, (channel, scale) in enumerate(zip(self.channels, self.scales, strict=True)):
            while isinstance(ceiling := channel.receive(0), wire.Ceiling):
                self._ceilings[index] = wire.Ceiling(
                    int(ceiling.ceiling_bytes * scale),
                    ceiling.emergency,
                    int(ceiling.solo_ceiling_bytes * scale),
                )
        return list(self._ceilings.values())

    def prepare(self, scheduler_output: SchedulerOutput) -> None:
        """Send the workers a step's block changes and memory limits."""
        for channel, scale in zip(self.channels, self.scales, strict=True):
            self._send(channel, wire.Prepare.of(scheduler_output, scale))

    def announce(self, scheduled_seqs: Sequence[ScheduledSeq]) -> None:
        """Send the workers a pass, without its tokens, before rank 0 runs it.

        `feed` must be called next, and `forward` must later get the passes in the same order.
        """
        self._broadcast(wire.RunPass.of(scheduled_seqs))
        self._num_announced += 1

    def feed(self, scheduled_seqs: Sequence[ScheduledSeq]) -> None:
        """Send the input tokens of the pass that was announced last, so the workers can run it."""
        self._broadcast(wire.Feed(_tokens_of(scheduled_seqs)))

    def forward(
        self, scheduled_seqs: Sequence[ScheduledSeq], input_ids: mx.array | None = None
    ) -> ForwardOutput:
        """Run the whole model across all ranks. This takes the place of `ModelRunner.forward`."""
        if chunks := [seq for seq in scheduled_seqs if not seq.wants_logits]:
            self._run_pass(chunks, _tokens_of(chunks))
        if with_logits := [seq for seq in scheduled_seqs if seq.wants_logits]:
            tokens = _tokens_of(with_logits) if input_ids is None else input_ids.tolist()
            return self._run_pass(with_logits, tokens)
        return ForwardOutput(None, [])

    def _run_pass(self, scheduled_seqs: Sequence[ScheduledSeq], tokens: list[int]) -> ForwardOutput:
        """Run rank 0's part of a pass. Send the pass to the workers, unless it was announced."""
        if self._num_announced:
            self._num_announced -= 1
        else:
            self._broadcast(wire.RunPass.of(scheduled_seqs))
            self._broadcast(wire.Feed(tokens))
        return self.parallel_runner.run(scheduled_seqs, lambda: tokens)

    def _broadcast(self, message: wire.Message) -> None:
        for channel in reversed(self.channels):  # a pipeline begins at the last rank
            self._send(channel, message)

    def _send(self, channel: ControlChannel, message: wire.Message) -> None:
        self.parallel_runner.counts.update(order_bytes=channel.send(message))


def _tokens_of(scheduled_seqs: Sequence[ScheduledSeq]) -> list[int]:
    return [token for scheduled in scheduled_seqs for token in scheduled.tokens]
