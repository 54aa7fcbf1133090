"""The models of a server, and the choice among them."""

from collections.abc import Callable, Iterator

from launcher.planning.plan import Plan
from server.api.errors import ApiError
from server.model import Model


class Models:
    """A single model, which answers to any name and stays loaded."""

    def __init__(self, plan: Plan) -> None:
        self.default = Model(plan.fit.shape.name, plan)
        self.named = {self.default.name: self.default}

    def __iter__(self) -> Iterator[Model]:
        return iter(self.named.values())

    @property
    def started(self) -> bool:
        return self.default.supervisor.readback is not None

    @property
    def state(self) -> str:
        return self.default.state

    def find(self, name: str) -> Model:
        if name not in self.named:
            message = f"This server has only {', '.join(self.named)}."
            raise ApiError(404, "model_not_found", message, "model")
        return self.named[name]

    def pick(self, name: str) -> Model:
        """The model that answers a request which names this one."""
        return self.default

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Runs until it is cancelled, or raises LaunchError when nothing can be served."""
        self.default.supervisor.on_ready = on_ready
        await self.default.supervisor.run(await self.default.prepare())
