"""The step loop of one machine: it overlaps decode steps, repays loans and survives failures."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.engine import Engine
from launcher.engine.core.executor import Pending
from launcher.engine.protocol.request import EngineOutput
from launcher.engine.protocol.scheduler_output import SchedulerOutput
from launcher.ipc.heap import trim_heap

log = logging.getLogger("launcher")


class _ModelFailure(Exception):
    """Work on the device raised an error, and the scheduler's state is intact."""


@contextmanager
def _on_device() -> Iterator[None]:
    """Mark any error in the block as a model failure, which the engine can recover from."""
    try:
        yield
    except Exception as error:  # MLX raises ValueError, RuntimeError and IndexError alike
        raise _ModelFailure(error) from error


@dataclass
class LocalEngine(Engine):
    """An engine that is not part of a cluster."""

    overlap: bool  # launch the next decode step before the previous step's tokens are read
    _pending: Pending | None = field(default=None, init=False)  # the step in flight

    @property
    def has_step_in_flight(self) -> bool:
        return self._pending is not None

    def step(self) -> list[EngineOutput]:
        """Run one step, and recover if the model fails in it.

        A fault in the scheduler is raised instead, so that the process restarts: the scheduler's
        block reference counts can no longer be trusted.
        """
        self._poll_memory_if_due(would_stall=self.has_step_in_flight)
        if self.loan_bytes != self.memory_monitor.loan_bytes:
            return self._step_with_new_loan()
        return self._step_or_recover()

    def _step_with_new_loan(self) -> list[EngineOutput]:
        """Apply `loan_bytes`. If it has fallen, step until the memory is back with the system.

        Evicted blocks may leave gaps in a driver's pool, so the footprint decides whether the
        eviction was enough. If not, the whole prompt cache goes.
        """
        is_repayment = self.loan_bytes < self.memory_monitor.loan_bytes
        allowed_bytes = self.memory_monitor.budget.bytes + self.loan_bytes
        self.scheduler.set_loan(self.loan_bytes)
        outputs = self._step_and_release() if is_repayment else []
        if is_repayment and self.read_memory_status().footprint_bytes > allowed_bytes:
            self.scheduler.drop_prompt_cache()
            outputs += self._step_and_release()
        self.memory_monitor = replace(self.memory_monitor, loan_bytes=self.loan_bytes)
        self.executor.allocator.set_loan(self.loan_bytes)
        self._poll_memory(would_stall=self.has_step_in_flight)
        return outputs

    def _step_and_release(self) -> list[EngineOutput]:
        """Run a newly scheduled step, which frees evicted blocks, and release the freed memory."""
        outputs = self._step_or_recover() if self._pending else []
        outputs += self._step_or_recover()
        self.executor.allocator.clear("memory")
        sync_device()
        trim_heap()
        return outputs

    def _step_or_recover(self) -> list[EngineOutput]:
        try:
            outputs = self._step()
        except _ModelFailure as error:
            log.exception("A step failed")
            self.executor.counts["failed_steps"] += 1
            self._pending = None
            outputs = []
            self.executor.reset()
            self.scheduler.recover(f"The model failed on this request: {error}")
        return outputs + self.scheduler.take_failures()

    def _step(self) -> list[EngineOutput]:
        """Launch a step, and return the outputs of that step or, with overlap, of the previous one.

        While a step is in flight, the same batch may only decode its next token. Every other
        scheduling decision waits until nothing is in flight.
        """
        previous = self._pending
        self._pending = None
        disk = self.scheduler.disk
        if disk.due:  # disk transfers happen only while nothing is in flight
            self.scheduler.can_continue_decode = False
        scheduler_output = self.scheduler.schedule_next_decode()
        if scheduler_output is None and previous is None:
            with _on_device():
                disk.exchange()
            scheduler_output = self._schedule()
            if not scheduler_output.scheduled_seqs:
                disk.wait()
        if scheduler_output is not None:
            self._launch_step(scheduler_output)
        if previous is None and not (self.overlap and self.scheduler.can_overlap):
            # No overlap: wait for the step that was just launched.
            previous = self._pending
            self._pending = None
        if previous is None:
            return []
        with _on_device():
            runner_output = previous()
        return self.scheduler.update_from_output(runner_output, self.clock())

    def _launch_step(self, scheduler_output: SchedulerOutput) -> None:
        """Launch a step. That waits for its prefill chunks, so it also measures their speed."""
        began = self.clock()
        with _on_device():
            self._pending = self.executor.run(scheduler_output)
        if self.scheduler.disk.storage:
            chunks = [
                range(seq.position, seq.position + seq.length)
                for seq in scheduler_output.scheduled_seqs
                if not seq.wants_logits
            ]
            self.scheduler.disk.rates.note_prefill(chunks, self.clock() - began)
