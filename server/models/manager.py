"""Several models behind one server: it starts and stops their engines as `swapping.py` decides."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.engine.protocol.messages import Start
from launcher.errors import DoesNotFit, LaunchError
from launcher.planning.ledger import LISTENER
from launcher.planning.plan import ModelEntry, MultiModelPlan, Plan
from launcher.settings.sizes import format_size
from server.api.common.errors import ApiError
from server.models.policy import ModelState, decide
from server.models.registry import ModelRegistry
from server.models.served_model import ServedModel

_TICK_SECONDS = 0.1  # turns and timeouts end with no event

log = logging.getLogger("launcher")


class SwappedModel(ServedModel):
    among_others = True

    def __init__(self, member: ModelEntry) -> None:
        super().__init__(member.name, member.plan)
        self.seat = ModelState(
            member.name, member.plan.budget.bytes, member.pinned, member.idle_timeout
        )
        self._fault = member.fault
        self.start: Start | None = None  # None if its files or its tokenizer could not be read
        self.engine: asyncio.Task[None] | None = None
        self.engine_client.open = False

    @property
    def state(self) -> str:
        if self.seat.state == "unloaded":
            return "failed" if self.failure else "unloaded"
        passing = {"loading": "loading", "stopping": "unloading"}
        return passing.get(self.seat.state) or super().state

    @property
    def is_resting(self) -> bool:
        return self.start is None or time.monotonic() < self.seat.retry_at

    def check_serves(self) -> None:
        if self.is_resting:
            raise ApiError(503, "unavailable", self.failure or "")

    async def prepare(self) -> Start:
        if self._fault:
            raise LaunchError(self._fault)
        return await super().prepare()

    def fail(self, error: LaunchError) -> None:
        self.failure = f"The model {self.name} failed: {error}"
        self.failures += 1
        self.seat.note_failure(time.monotonic())
        log.error("%s", self.failure)
        crowded = isinstance(error, DoesNotFit)
        self.engine_client.fail(self.failure, "memory_pressure" if crowded else "engine_error")


class ModelManager(ModelRegistry):
    def __init__(self, plan: Plan, lineup: MultiModelPlan) -> None:
        members = (*lineup.members, *lineup.left_out)
        self._models = {each.name: SwappedModel(each) for each in members}
        default = next(each.name for each in members if each.default)
        super().__init__(plan, self._models[default], self._models.values())
        self._lineup, self._started, self._changed = lineup, False, asyncio.Event()
        for model in self._models.values():
            model.engine_client.on_change = self._changed.set
            model.engine_client.on_ready = partial(self._note_ready, model)

    @property
    def started(self) -> bool:
        return self._started

    @property
    def state(self) -> str:
        """It is "ok" while a request for some model would be served."""
        if not self._started:
            return "loading"
        states = {model.state for model in self._models.values() if not model.is_resting}
        return "ok" if states - {"short of memory"} else next(iter(states), "failed")

    def pick(self, name: str) -> ServedModel:
        model = self._models[self.find(name).name if name else self.default.name]
        if model.start is None:
            model.check_serves()
        return model

    async def run(self, on_ready: Callable[[], None]) -> None:
        models = await self._prepare()
        try:
            while True:
                self._changed.clear()
                self._step(models)
                if not self._started and all(each.seat.state != "loading" for each in models):
                    self._started = True
                    on_ready()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self._changed.wait()
        finally:
            for model in models:
                if model.engine and model.seat.state != "stopping":
                    model.engine.cancel()
            await asyncio.gather(*(m.engine for m in models if m.engine), return_exceptions=True)

    async def _prepare(self) -> list[SwappedModel]:
        """Every download and tokenizer comes now, so that no request ever starts one."""
        starts = {}
        for model in self._models.values():
            try:
                starts[model] = await model.prepare()
            except LaunchError as error:
                model.fail(LaunchError(f"{error} Then restart the server."))
        if not starts:
            raise LaunchError("No model can be served.")
        excess = self._measure_listener()
        for model, start in starts.items():
            model.start = replace(start, server_excess_bytes=excess)
        return list(starts)

    def _measure_listener(self) -> int:
        """What this process takes above its estimate."""
        for line in self._lineup.ledger:
            if line.name == LISTENER:
                reading = self.read()
                self.measured[LISTENER] = reading.footprint_bytes or reading.rss_bytes
                return max(self.measured[LISTENER] - line.bytes, 0)
        return 0

    def _step(self, models: list[SwappedModel]) -> None:
        now = time.monotonic()
        for model in models:
            if model.engine and model.engine.done():
                self._reap(model, model.engine)
            tickets = model.engine_client.inflight.values()
            admitted = sum(ticket.admitted for ticket in tickets)
            model.seat.note_requests(admitted, len(tickets) - admitted, now)
        for seat in decide([model.seat for model in models], self._lineup.room_bytes, now):
            self._follow(self._models[seat.name])

    def _follow(self, model: SwappedModel) -> None:
        seat, supervisor = model.seat, model.engine_client
        supervisor.open = False
        if seat.state == "open":
            supervisor.reopen()
        elif seat.state == "loading" and model.start:
            log.info("Loading %s into its share, %s.", model.name, format_size(seat.share_bytes))
            model.engine = asyncio.create_task(supervisor.run(model.start))
            model.engine.add_done_callback(lambda _: self._changed.set())
        elif seat.state == "stopping" and model.engine:
            log.info("Unloading %s.", model.name)
            model.engine.cancel()

    def _note_ready(self, model: SwappedModel) -> None:
        if model.seat.state == "loading":  # and not restarted
            model.seat.note_ready(now := time.monotonic())
            model.failure = None
            log.info("Loaded %s in %.1f s.", model.name, now - model.seat.load_began)
            model.engine_client.reopen()
            self._changed.set()

    def _reap(self, model: SwappedModel, engine: "asyncio.Task[None]") -> None:
        """The engine's process has been waited for, so its memory is back."""
        model.engine, model.engine_client.open = None, False
        model.seat.note_ended()
        if error := None if engine.cancelled() else engine.exception():
            model.fail(error if isinstance(error, LaunchError) else LaunchError(repr(error)))
