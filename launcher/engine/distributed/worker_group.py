"""The other ranks, as rank 0 sees them: it sends them its steps, and hears what they can hold."""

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
    channels: Sequence[ControlChannel]  # of rank 1 and up
    part: ParallelRunner  # rank 0's own
    on_wait: Callable[[], None]

    def __post_init__(self) -> None:
        self.scales: Sequence[float] = ()  # what one byte of each counts for
        self._ceilings: dict[int, wire.Ceiling] = {}
        self._announced = 0  # passes that they have been sent, and that have not run here

    def measure(self) -> list[wire.Measured]:
        """They drop all state for it. It waits for those that are still loading."""
        for channel in self.channels:
            channel.send(wire.Measure())
        self._ceilings, answers = {}, []
        for channel in self.channels:
            while not isinstance(answer := channel.receive(POLL_SECONDS), wire.Measured):
                self.on_wait()
            answers.append(answer)
        return answers

    def ceilings(self) -> list[wire.Ceiling]:
        """The latest of each, in the scheduler's bytes."""
        for index, (channel, scale) in enumerate(zip(self.channels, self.scales, strict=True)):
            while isinstance(told := channel.receive(0), wire.Ceiling):
                self._ceilings[index] = wire.Ceiling(
                    int(told.ceiling_bytes * scale),
                    told.emergency,
                    int(told.solo_ceiling_bytes * scale),
                )
        return list(self._ceilings.values())

    def prepare(self, step: SchedulerOutput) -> None:
        for channel, scale in zip(self.channels, self.scales, strict=True):
            self._send(channel, wire.Prepare.of(step, scale))

    def announce(self, work: Sequence[ScheduledSeq]) -> None:
        """Of work that `forward` will be given later, in this order. `feed` must come next."""
        self._order(wire.RunPass.of(work))
        self._announced += 1

    def feed(self, work: Sequence[ScheduledSeq]) -> None:
        """Let them start on the work that was announced last, now that it has its tokens."""
        self._order(wire.Feed(_tokens_of(work)))

    def forward(self, work: Sequence[ScheduledSeq], fed: mx.array | None = None) -> ForwardOutput:
        """As `ModelRunner.forward`, through the whole model."""
        if chunks := [each for each in work if not each.wants_logits]:
            self._run(chunks, _tokens_of(chunks))
        if rows := [each for each in work if each.wants_logits]:
            return self._run(rows, _tokens_of(rows) if fed is None else fed.tolist())
        return ForwardOutput(None, [])

    def _run(self, work: Sequence[ScheduledSeq], tokens: list[int]) -> ForwardOutput:
        if self._announced:
            self._announced -= 1
        else:
            self._order(wire.RunPass.of(work))
            self._order(wire.Feed(tokens))
        return self.part.run(work, lambda: tokens)

    def _order(self, order: wire.Message) -> None:
        for channel in reversed(self.channels):  # a pipeline begins at the last rank
            self._send(channel, order)

    def _send(self, channel: ControlChannel, message: wire.Message) -> None:
        self.part.counts.update(order_bytes=channel.send(message))


def _tokens_of(work: Sequence[ScheduledSeq]) -> list[int]:
    return [token for each in work for token in each.tokens]
