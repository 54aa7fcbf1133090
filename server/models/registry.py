"""A server's models, and choosing the one that a request names."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

from launcher.errors import LaunchError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import Reading, make_gauge
from launcher.memory.pooling_spec import Task
from launcher.planning.plan import Plan
from server.api.common.errors import ApiError
from server.models.served_model import ServedModel


class ModelRegistry(ABC):
    """The models of a server. It has one kind for a single model, and one for several."""

    def __init__(self, plan: Plan, default: ServedModel, models: Iterable[ServedModel]) -> None:
        self.default = default
        self.measured: dict[str, int] = {}  # of the server's own ledger, by the name of a line
        self._named = {model.name: model for model in models}
        self._engine_counts_server = plan.fit.with_server
        self._gauge = make_gauge(plan.hardware, this_host({}))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._named.values())

    def find(self, name: str) -> ServedModel:
        """Return the model with exactly this name, or raise a 404."""
        if name not in self._named:
            names = ", ".join(self._named)
            message = f"There is no such model or alias. This server has only {names}."
            raise ApiError(404, "model_not_found", message, "model")
        return self._named[name]

    def read(self) -> Reading:
        """Measure the memory of this process and its engines now."""
        return self._gauge(
            [os.getpid(), *filter(None, (model.engine_client.pid for model in self))]
        )

    @property
    def footprint_bytes(self) -> int:
        """The memory that the server and its engines take from the pool.

        A single model's engine includes the server in its own figure. Where the driver hides a
        process's memory, the engines' estimates are added up instead.
        """
        engine_bytes = sum(model.engine_client.stats.footprint_bytes for model in self)
        if engine_bytes and self._engine_counts_server:
            return engine_bytes
        return self.read().footprint_bytes or engine_bytes + sum(self.measured.values())

    @property
    @abstractmethod
    def started(self) -> bool: ...

    @property
    @abstractmethod
    def state(self) -> str: ...

    @abstractmethod
    def pick(self, name: str, task: Task = "generate") -> ServedModel:
        """Return the model for a request to do `task` that gives this name, which may be empty."""

    @abstractmethod
    async def run(self, on_ready: Callable[[], None]) -> None:
        """Run the engines until cancelled. Raises LaunchError when nothing can be served."""


class SingleModelRegistry(ModelRegistry):
    """One model that stays loaded, and serves requests for any name."""

    def __init__(self, plan: Plan) -> None:
        model = ServedModel(plan.fit.model_spec.name, plan)
        super().__init__(plan, model, [model])

    @property
    def started(self) -> bool:
        return self.default.engine_client.engine_info is not None

    @property
    def state(self) -> str:
        return self.default.state

    def pick(self, name: str, task: Task = "generate") -> ServedModel:
        return self.default

    async def run(self, on_ready: Callable[[], None]) -> None:
        engine_client = self.default.engine_client
        engine_client.on_ready = on_ready
        try:
            await engine_client.run(await self.default.prepare())
        except LaunchError as error:
            engine_client.fail(f"The server is stopping: {error}")
            raise
