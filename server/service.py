"""The state behind the routes: the plan, the tokenizer and the engine's supervisor."""

import time
from typing import Any

from starlette.requests import Request

from launcher.planning.document import explain, with_readings
from launcher.planning.plan import Plan
from launcher.text.codec import Codec
from server.errors import ApiError, invalid
from server.formats import Format
from server.generation import Generation
from server.intake import Intake
from server.metrics import Metrics
from server.reply import Reply
from server.schemas import Body
from server.supervisor import Supervisor


class Service:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.supervisor = Supervisor(plan)
        self.metrics = Metrics(plan.budget.bytes, self.supervisor)
        self.draining = False
        self.model = {
            "id": plan.fit.shape.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mlx-launcher",
        }
        self._document = explain(plan)
        self._capacity = plan.settings.batch.parallel + plan.settings.batch.max_queue

    def use(self, codec: Codec) -> None:
        self._codec, self._intake = codec, Intake(codec, self.plan.settings.server.max_body or 0)

    @property
    def state(self) -> str:
        """It is "ok" only when a request would be served."""
        supervisor = self.supervisor
        if self.draining:
            return "draining"
        if not supervisor.ready:
            return "restarting" if supervisor.readback else "loading"
        return "ok" if supervisor.stats.accepting else "short of memory"

    def document(self) -> dict[str, Any]:
        if not (readback := self.supervisor.readback):
            return self._document
        return with_readings(
            self._document, readback.settings, readback.environment, readback.measured
        )

    async def complete(self, request: Request, kind: type[Body]) -> Reply:
        readback = self.supervisor.readback
        if readback is None or self.draining:
            raise ApiError(503, "unavailable", f"The server is {self.state}. Try again.")
        self._check_queue(1)
        job = await self._intake.read(request, kind, readback.room)
        self._check_queue(len(job.prompts) * job.n)
        generation = Generation(job, self._codec, self.supervisor, self.metrics)
        return Reply(generation, Format(generation, self._codec, self.plan.fit.shape.name))

    def _check_queue(self, choices: int) -> None:
        limit = f"batch.parallel + batch.max_queue = {self._capacity}"
        if choices > self._capacity:
            raise invalid(f"{choices} choices are more than {limit}. Ask for fewer.", "n")
        if len(self.supervisor.tickets) + choices > self._capacity:
            raise ApiError(429, "queue_full", f"The queue is full ({limit}). Try again.")
