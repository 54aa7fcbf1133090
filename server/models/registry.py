"""The models of a server, and the choice among them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

from launcher.errors import LaunchError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import Reading, make_gauge
from launcher.planning.plan import Plan
from server.api.common.errors import ApiError
from server.models.served_model import ServedModel


class ModelRegistry(ABC):
    def __init__(self, plan: Plan, default: ServedModel, models: Iterable[ServedModel]) -> None:
        self.default = default
        self.measured: dict[str, int] = {}  # of the server's own ledger, by the name of a line
        self._named = {model.name: model for model in models}
        self._engine_counts_server = plan.fit.with_server
        self._gauge = make_gauge(plan.hardware, this_host({}))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._named.values())

    def find(self, name: str) -> ServedModel:
        if name not in self._named:
            message = f"There is no such model. This server has only {', '.join(self._named)}."
            raise ApiError(404, "model_not_found", message, "model")
        return self._named[name]

    def read(self) -> Reading:
        """This process and its engines, as they are now."""
        return self._gauge([os.getpid(), *filter(None, (m.engine_client.pid for m in self))])

    @property
    def footprint_bytes(self) -> int:
        """A single engine counts the server in. Where the driver hides them, engines estimate."""
        engines = sum(model.engine_client.stats.footprint_bytes for model in self)
        if engines and self._engine_counts_server:
            return engines
        return self.read().footprint_bytes or engines + sum(self.measured.values())

    @property
    @abstractmethod
    def started(self) -> bool: ...

    @property
    @abstractmethod
    def state(self) -> str: ...

    @abstractmethod
    def pick(self, name: str) -> ServedModel:
        """The model that answers a request which names this one, or none."""

    @abstractmethod
    async def run(self, on_ready: Callable[[], None]) -> None:
        """Runs until it is cancelled, or raises LaunchError when nothing can be served."""


class SingleModelRegistry(ModelRegistry):
    """It answers to any name, and stays loaded."""

    def __init__(self, plan: Plan) -> None:
        model = ServedModel(plan.fit.model_spec.name, plan)
        super().__init__(plan, model, [model])

    @property
    def started(self) -> bool:
        return self.default.engine_client.engine_info is not None

    @property
    def state(self) -> str:
        return self.default.state

    def pick(self, name: str) -> ServedModel:
        return self.default

    async def run(self, on_ready: Callable[[], None]) -> None:
        supervisor = self.default.engine_client
        supervisor.on_ready = on_ready
        try:
            await supervisor.run(await self.default.prepare())
        except LaunchError as error:
            supervisor.fail(f"The server is stopping: {error}")
            raise
