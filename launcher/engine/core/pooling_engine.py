"""The step loop of a model that embeds or reranks. It has no KV cache, and no decode steps."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from launcher.engine.backends.registry import sync_device
from launcher.engine.core.allocator import Allocator
from launcher.engine.model.pooling.pooler import TextBatch
from launcher.engine.model.pooling.runner import PoolingRunner
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.request import EngineOutput, Failure, Request
from launcher.engine.protocol.stats import EngineStats, Progress
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS, MemoryMonitor
from launcher.engine.scheduling.pooling_scheduler import (
    PoolingBatch,
    PoolingJob,
    PoolingScheduler,
)
from launcher.memory.pooling_costs import PoolingCosts
from launcher.settings.schema import Settings

_NOT_FINITE = Failure(
    "engine_error",
    "The model's output for a text is not finite. If it runs in float16, use --dtype bfloat16 or "
    "float32.",
)

log = logging.getLogger("launcher")


@dataclass
class PoolingEngine:
    """Serves requests for one pooling model. Call `add` for each request, and `step` in a loop.

    A request has one output, once all of its texts have run.
    """

    scheduler: PoolingScheduler
    runner: PoolingRunner
    allocator: Allocator
    memory_monitor: MemoryMonitor
    capacity: Capacity
    costs: PoolingCosts
    settings: Settings
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        # Called with the ids of requests whose first texts are about to run.
        self.on_start: Callable[[list[int]], None] = lambda request_ids: None
        self.loan_bytes = 0  # never used, since only a prompt cache borrows
        self._counts: Counter[str] = Counter()
        self._failures: list[EngineOutput] = []
        self._step_bytes = 0  # the working memory of the latest step
        self._poll_memory()

    @property
    def busy(self) -> bool:
        """Whether a step now would do work. Requests that are held for memory do not count."""
        jobs = self.scheduler.jobs.values()
        return bool(self._failures) or any(job.held_since is None for job in jobs)

    def on_progress(self, notify: Callable[[], None]) -> None:
        """Call `notify` between layers, so that a long step can show that it is alive."""
        self.runner.after_layer = notify

    def add(self, request: Request) -> None:
        """Queue a request, unless start-up left less context than its sender expected."""
        assert request.pooling
        longest = max(request.pooling.lengths)
        if longest <= self.capacity.max_model_len:
            self.scheduler.add(request)
            return
        message = (
            f"A text has {longest} tokens, and as measured at start-up this model's maximum "
            f"context length is {self.capacity.max_model_len}. Shorten it, or raise the budget."
        )
        self._fail(request.id, Failure("context_length_exceeded", message))

    def cancel(self, request_id: int) -> None:
        self.scheduler.remove(request_id)

    def flush(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Do nothing: a pooling model has no prompt cache to write to disk."""

    def step(self) -> list[EngineOutput]:
        """Run one batch, and return the outputs of the requests that finished or failed."""
        if self.clock() >= self._next_poll_time:
            self._poll_memory()
        job = self._next_job()
        outputs = self._run(self.scheduler.schedule(job, self._fits)) if job else []
        outputs += self._failures
        self._failures = []
        return outputs

    def stats(self) -> EngineStats:
        """Return a snapshot of the memory use, the queue and the counters."""
        jobs = self.scheduler.jobs
        num_running = sum(job.num_read_tokens > 0 for job in jobs.values())
        return EngineStats(
            *self.allocator.mlx_counters(),
            footprint_bytes=self._memory_status.footprint_bytes,
            reserved_bytes=self._step_bytes if num_running else 0,
            running=num_running,
            waiting=len(jobs) - num_running,
            held=frozenset(key for key, job in jobs.items() if job.held_since is not None),
            accepting=self._lone_text_bytes(1) <= self._memory_status.solo_ceiling_bytes,
            counts=Counter(self._counts),
            clears=Counter(self.allocator.clears),
            progress={request_id: _progress_of(job) for request_id, job in jobs.items()},
        )

    def _next_job(self) -> PoolingJob | None:
        """Return the first request in turn whose longest text has memory now.

        The requests before it are held, and fail after memory.max_wait.
        """
        memory = self.settings.memory
        free_bytes = self._memory_status.solo_ceiling_bytes
        for job in list(self.scheduler.jobs.values()):
            needed_bytes = self._lone_text_bytes(job.unscheduled[-1].length)
            if needed_bytes <= free_bytes:
                job.held_since = None
                return job
            if job.held_since is None:
                job.held_since = self.clock()
            elif self.clock() - job.held_since > memory.max_wait:
                failure = self.capacity.held_too_long(needed_bytes, free_bytes, memory)
                self._fail(job.request.id, failure)
        return None

    def _lone_text_bytes(self, length: int) -> int:
        _, length = self.scheduler.limits.shape(1, length)
        return self.costs.step_bytes(length, length)

    @property
    def _ceiling_bytes(self) -> int:
        return min(self.capacity.available_bytes, self._memory_status.ceiling_bytes)

    def _fits(self, num_rows: int, length: int) -> bool:
        return self.costs.step_bytes(num_rows * length, length) <= self._ceiling_bytes

    def _run(self, batch: PoolingBatch) -> list[EngineOutput]:
        """Run a batch, and return the outputs of the requests that it completes."""
        jobs = list(dict.fromkeys(text.job for text in batch.texts))
        if started := [job.request.id for job in jobs if not job.num_read_tokens]:
            self.on_start(started)
        self._step_bytes = self.costs.step_bytes(batch.num_rows * batch.length, batch.length)
        spare_bytes = max(self._ceiling_bytes - self._step_bytes, 0)
        buffer_bytes = min(self.settings.allocator.cache_limit or 0, spare_bytes)
        try:
            self.allocator.set_step_limits(buffer_bytes, self._step_bytes + buffer_bytes)
            rows = self.runner.forward(_pad(batch))
            self.allocator.count_step()
        except Exception as error:  # MLX raises ValueError, RuntimeError and IndexError alike
            log.exception("A step failed")
            self._counts["failed_steps"] += 1
            failure = Failure("engine_error", f"The model failed on this request: {error}")
            for job in jobs:
                self._fail(job.request.id, failure)
            return []
        self._counts["pooled_texts"] += len(batch.texts)
        self._counts["pooling_steps"] += 1
        self._counts["padding_tokens"] += batch.num_rows * batch.length - sum(
            text.length for text in batch.texts
        )
        is_finite = np.isfinite(rows).all(axis=1)
        for text, row, is_valid in zip(batch.texts, rows, is_finite, strict=False):
            request = text.job.request
            if is_valid:
                text.job.outputs[text.position] = self._finish_row(row, request)
                text.job.num_read_tokens += text.length
            elif request.id in self.scheduler.jobs:
                self._fail(request.id, _NOT_FINITE)
        finished = [job for job in jobs if job.is_finished]
        for job in finished:
            self.scheduler.remove(job.request.id)
        return [
            EngineOutput(job.request.id, finish="stop", pooled=b"".join(job.outputs))
            for job in finished
        ]

    def _finish_row(self, row: np.ndarray, request: Request) -> bytes:
        """Cut a text's output to the size that was asked for, and then normalize it."""
        assert request.pooling
        row = row[: request.pooling.dimensions]
        if self.runner.model.pooling_spec.normalize:
            row = row / max(float(np.linalg.norm(row)), 1e-12)
        return row.tobytes()

    def _fail(self, request_id: int, failure: Failure) -> None:
        self.scheduler.remove(request_id)
        self._failures.append(EngineOutput(request_id, failure=failure))

    def _poll_memory(self) -> None:
        """Read the machine's memory, for the ceiling of the next steps."""
        self._memory_status = self.allocator.check_memory(self.memory_monitor)
        if self._memory_status.ceiling_bytes < self.capacity.available_bytes:
            sync_device()  # freed memory may still be charged to this process
            self._memory_status = self.allocator.check_memory(self.memory_monitor)
        if self._memory_status.emergency:
            self.allocator.clear("emergency")
        self._next_poll_time = self.clock() + POLL_SECONDS


def _pad(batch: PoolingBatch) -> TextBatch:
    """Gather a batch's texts from their requests, in the batch's shape."""
    texts = [text.job.request.prompt[text.start : text.start + text.length] for text in batch.texts]
    params = [text.job.request.pooling for text in batch.texts if text.job.request.pooling]
    prefix_lens = [pooling.prefix_len for pooling in params]
    shape = batch.num_rows, batch.length
    return TextBatch.of(texts, prefix_lens, params[0].label_tokens, shape)


def _progress_of(job: PoolingJob) -> Progress:
    if job.held_since is not None:
        return Progress("waiting", "other_programs", read_tokens=job.num_read_tokens)
    state = "reading" if job.num_read_tokens else "waiting"
    return Progress(state, read_tokens=job.num_read_tokens)
