"""Several models behind one server: starting and stopping their engines as `policy.py` decides."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.engine.protocol.messages import Start
from launcher.errors import DoesNotFit, LaunchError
from launcher.memory.pooling_spec import Task
from launcher.planning.ledger import LISTENER
from launcher.planning.multi_model.aliases import default_for, match_alias
from launcher.planning.plan import ModelEntry, MultiModelPlan, Plan
from launcher.settings.sizes import format_size
from server.api.common.errors import ApiError
from server.models.loans import Loan
from server.models.policy import ModelState, decide
from server.models.registry import ModelRegistry
from server.models.served_model import ServedModel

_TICK_SECONDS = 0.1  # no event marks the end of a turn or a timeout, so they are polled

log = logging.getLogger("launcher")


class SwappedModel(ServedModel):
    """A model that may be unloaded to make room for another."""

    def __init__(self, entry: ModelEntry) -> None:
        super().__init__(entry.name, entry.plan)
        self.is_one_of_several = not (entry.plan.model and entry.plan.fit.with_server)
        idle_timeout = entry.plan.settings.model.idle_timeout
        self.policy_state = ModelState(
            entry.name,
            entry.plan.budget.bytes,
            entry.pinned,
            idle_timeout,
            Loan(entry.max_loan_bytes),
        )
        self._fault = entry.fault
        self.start: Start | None = None  # None if its files or its tokenizer could not be read
        self.engine: asyncio.Task[None] | None = None
        self.engine_client.open = False

    @property
    def state(self) -> str:
        if self.policy_state.state == "unloaded":
            return "failed" if self.failure else "unloaded"
        transient = {"loading": "loading", "stopping": "unloading"}
        return transient.get(self.policy_state.state) or super().state

    @property
    def is_backing_off(self) -> bool:
        """Whether it failed so recently that requests are refused instead of starting a load."""
        return self.start is None or time.monotonic() < self.policy_state.retry_at

    def check_available(self) -> None:
        if self.is_backing_off:
            raise ApiError(503, "unavailable", self.failure or "")

    async def prepare(self) -> Start:
        if self._fault:
            raise LaunchError(self._fault)
        return await super().prepare()

    def fail(self, error: LaunchError) -> None:
        """Record a failed load or a dead engine, and fail the requests that wait for it."""
        self.failure = f"The model {self.name} failed: {error}"
        self.failures += 1
        self.policy_state.note_failure(time.monotonic())
        log.error("%s", self.failure)
        lacks_memory = isinstance(error, DoesNotFit)
        self.engine_client.fail(self.failure, "memory_pressure" if lacks_memory else "engine_error")


class ModelManager(ModelRegistry):
    """The registry for a plan with [models]. It loads each model when a request needs it."""

    def __init__(self, plan: Plan, multi_model_plan: MultiModelPlan) -> None:
        entries = (*multi_model_plan.members, *multi_model_plan.left_out)
        self._entries = entries
        self._models = {entry.name: SwappedModel(entry) for entry in entries}
        default = next(entry.name for entry in entries if entry.default)
        super().__init__(plan, self._models[default], self._models.values())
        self._multi_model_plan = multi_model_plan
        self._started = False
        self._changed = asyncio.Event()
        for model in self._models.values():
            model.engine_client.on_change = self._changed.set
            model.engine_client.on_ready = partial(self._note_ready, model)

    @property
    def started(self) -> bool:
        return self._started

    @property
    def state(self) -> str:
        """What /health reports. It is "ok" while a request for some model would be served."""
        if not self._started:
            return "loading"
        states = {model.state for model in self._models.values() if not model.is_backing_off}
        return "ok" if states - {"short of memory"} else next(iter(states), "failed")

    def find(self, name: str, task: Task = "generate") -> ServedModel:
        """Return the model with this name or alias, or raise a 404."""
        entry = None if name in self._models else match_alias(name, self._entries, task)
        return super().find(entry.name if entry else name)

    def pick(self, name: str, task: Task = "generate") -> ServedModel:
        chosen = self.find(name, task) if name else default_for(self._entries, task)
        model = self._models[chosen.name]
        if model.start is None:
            model.check_available()
        return model

    async def run(self, on_ready: Callable[[], None]) -> None:
        models = await self._prepare()
        try:
            while True:
                self._changed.clear()
                self._apply_policy(models)
                if not self._started and all(
                    model.policy_state.state != "loading" for model in models
                ):
                    self._started = True
                    on_ready()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self._changed.wait()
        finally:
            for model in models:
                if model.engine and model.policy_state.state != "stopping":
                    model.engine.cancel()
            await asyncio.gather(
                *(model.engine for model in models if model.engine), return_exceptions=True
            )

    async def _prepare(self) -> list[SwappedModel]:
        """Fetch every model and load its tokenizer now, so that no request starts a download."""
        starts = {}
        for model in self._models.values():
            try:
                starts[model] = await model.prepare()
            except LaunchError as error:
                model.fail(LaunchError(f"{error} Then restart the server."))
        if not starts:
            raise LaunchError("No model can be served.")
        excess_bytes = self._measure_listener()
        for model, start in starts.items():
            model.start = replace(start, server_excess_bytes=excess_bytes)
        return list(starts)

    def _measure_listener(self) -> int:
        """Return how much more memory this process takes than the ledger estimated."""
        for line in self._multi_model_plan.ledger:
            if line.name == LISTENER:
                reading = self.read()
                self.measured[LISTENER] = reading.footprint_bytes or reading.rss_bytes
                return max(self.measured[LISTENER] - line.bytes, 0)
        return 0

    def _apply_policy(self, models: list[SwappedModel]) -> None:
        """Tell the policy about each model's requests, and carry out its decisions."""
        now = time.monotonic()
        for model in models:
            if model.engine and model.engine.done():
                self._reap(model, model.engine)
            inflight = model.engine_client.inflight.values()
            admitted = sum(request.admitted for request in inflight)
            model.policy_state.note_requests(admitted, len(inflight) - admitted, now)
        for policy_state in decide(
            [model.policy_state for model in models], self._multi_model_plan.shareable_bytes, now
        ):
            self._carry_out(self._models[policy_state.name])
        for model in models:
            loan = model.policy_state.loan
            if loan.granted_bytes != model.engine_client.loan_bytes:
                model.engine_client.lend(loan.granted_bytes)
                if loan.held_bytes > loan.granted_bytes:
                    model.engine_client.when_caught_up(partial(self._note_repaid, model))

    def _note_repaid(self, model: SwappedModel) -> None:
        if model.policy_state.state != "stopping":  # a stopping engine repays only by exiting
            model.policy_state.loan.note_repaid()
            self._changed.set()

    def _carry_out(self, model: SwappedModel) -> None:
        """Load, unload, open or close a model, as its new state says."""
        policy_state = model.policy_state
        engine_client = model.engine_client
        engine_client.open = False
        if policy_state.state == "open":
            engine_client.reopen()
        elif policy_state.state == "loading" and model.start:
            log.info("Loading %s into %s.", model.name, format_size(policy_state.share_bytes))
            model.engine = asyncio.create_task(engine_client.run(model.start))
            model.engine.add_done_callback(lambda _: self._changed.set())
        elif policy_state.state == "stopping" and model.engine:
            log.info("Unloading %s.", model.name)
            model.engine.cancel()

    def _note_ready(self, model: SwappedModel) -> None:
        if model.policy_state.state == "loading":  # and not restarted
            model.policy_state.note_ready(now := time.monotonic())
            model.failure = None
            log.info("Loaded %s in %.1f s.", model.name, now - model.policy_state.load_began)
            model.engine_client.reopen()
            self._changed.set()

    def _reap(self, model: SwappedModel, engine: "asyncio.Task[None]") -> None:
        """Mark a model as unloaded. Its engine's process has exited, so its memory is free."""
        model.engine = None
        model.engine_client.open = False
        model.policy_state.note_ended()
        if not engine.cancelled() and (error := engine.exception()):
            model.fail(error if isinstance(error, LaunchError) else LaunchError(repr(error)))


class IdleModelManager(ModelManager):
    """The registry for a single model with model.idle_timeout, which serves any name.

    It starts like any server of one model: loaded, or not at all.
    """

    def __init__(self, plan: Plan) -> None:
        name = plan.fit.model_spec.name
        entry = ModelEntry(name, default=True, pinned=False, aliases=("*",), plan=plan)
        super().__init__(plan, MultiModelPlan((entry,), (), plan.budget.bytes, ((name,),), None))

    async def _prepare(self) -> list[SwappedModel]:
        (model,) = self._models.values()
        model.start = await model.prepare()
        model.policy_state.begin_load(time.monotonic())
        self._carry_out(model)
        return [model]

    def _reap(self, model: SwappedModel, engine: "asyncio.Task[None]") -> None:
        if not self.started:
            engine.result()
        super()._reap(model, engine)
