"""One model behind the server: its plan, its tokenizer and its engine's supervisor."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TypeVar

from launcher.checkpoint import fetch_models
from launcher.engine.model.unchanged import reading_unchanged
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.messages import Start
from launcher.ipc.heap import trim_heap
from launcher.ipc.parent import shun_pytorch
from launcher.planning.plan import Plan
from launcher.text.processor import Processor
from server.models.engine_client import EngineClient

T = TypeVar("T")


class ServedModel:
    processor: Processor  # set by `prepare`
    among_others = False  # the log then gives its name

    def __init__(self, name: str, plan: Plan) -> None:
        self.name, self.plan = name, plan
        self.failures = 0
        self.failure: str | None = None  # the latest, until it next loads
        self.engine_client = EngineClient(plan.settings.server.stall_timeout)

    @property
    def capacity(self) -> Capacity:
        """As its latest engine measured it, or as planned until one has."""
        readback = self.engine_client.engine_info
        return readback.capacity if readback else self._planned

    @property
    def context(self) -> int:
        """It is 0 for a model that was left out of the plan."""
        return self.capacity.max_model_len if self.plan.model else 0

    @cached_property
    def _planned(self) -> Capacity:
        return Capacity.of(EngineConfig.from_plan(self.plan), self.plan.fit.costs)

    @property
    def places(self) -> int:
        """How many choices may run and wait."""
        batch = self.plan.settings.batch
        return batch.parallel + batch.max_queue

    @property
    def free_places(self) -> int:
        return self.places - len(self.engine_client.inflight)

    @property
    def state(self) -> str:
        supervisor = self.engine_client
        if supervisor.absent:
            return "waiting for a rank"
        if not supervisor.ready:
            return "restarting" if supervisor.engine_info else "loading"
        return "ok" if supervisor.stats.accepting else "short of memory"

    def check_serves(self) -> None:
        """Raise if a request should not wait for it. A single model always may be waited for."""

    async def prepare(self) -> Start:
        """Fetch its files and read its tokenizer.

        That comes before any engine, since it takes memory for a moment that weights need later.
        """
        return await _in_background(self._prepare)

    def _prepare(self) -> Start:
        plan = self.plan
        folders = fetch_models(plan.settings, plan.fit.model_spec.files)
        shun_pytorch()
        with reading_unchanged(folders[0], plan.fit.model_spec):
            self.processor = Processor(
                folders[0], plan.fit.model_spec, plan.settings.model.trust_remote_code
            )
        label = f"{self.name}: " if self.among_others else ""
        start = Start(EngineConfig.from_plan(plan), folders, self.processor.vocabulary, label=label)
        trim_heap()
        return start


def _in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Unlike `asyncio.to_thread`, this lets the process exit in the middle of a download."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
