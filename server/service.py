"""What stands behind the routes: it takes a request in, charges it and has it answered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request

from launcher.planning.memory_estimate import QUEUE_BYTES_PER_TOKEN
from launcher.planning.plan import Plan
from launcher.settings.sizes import format_size
from launcher.text.prompt import BadPrompt
from server.api.common.bodies import BodyLimits, parse
from server.api.common.encoding import Raw
from server.api.common.errors import ApiError, invalid
from server.api.common.options import GenerationBody
from server.api.common.writer import WriterContext
from server.api.tokenizer import QueryBody
from server.http.connections import CONNECTION_BYTES, MAX_CONNECTIONS, ConnectionLimiter
from server.http.queue_shares import QueueShares
from server.http.request_memory import QueueMemory, Reservation
from server.metrics import Metrics
from server.models.manager import ModelManager
from server.models.registry import SingleModelRegistry
from server.models.served_model import ServedModel
from server.requests.grammar_checker import GrammarChecker
from server.requests.input_processor import InputProcessor
from server.requests.output_processor import OutputProcessor
from server.requests.prepared_request import PreparedRequest
from server.requests.response import ResponseSender

_MIN_CONNECTIONS = 8

T = TypeVar("T")


class Service:
    """Half of server.queue_memory is for connections, and half for what their requests hold."""

    def __init__(self, plan: Plan) -> None:
        server = plan.settings.server
        half = (server.queue_memory or 0) // 2
        self.models = ModelManager(plan, plan.lineup) if plan.lineup else SingleModelRegistry(plan)
        self.draining = False
        self._shares_host_memory = plan.hardware.shared
        connections = min(max(half // CONNECTION_BYTES, _MIN_CONNECTIONS), MAX_CONNECTIONS)
        self.connection_limiter = ConnectionLimiter(connections, server.upload_timeout)
        context = max(m.plan.fit.context_limit for m in self.models if m.plan.model)
        self._allowance = QueueMemory(half + QUEUE_BYTES_PER_TOKEN * context)
        self.grammar_checker = GrammarChecker(server.grammar_memory or 0)
        self.metrics = Metrics(plan, self.models, self._allowance, lambda: self.footprint_bytes)
        self._max_body_bytes = server.max_body or 0
        self._intake = InputProcessor(self._max_body_bytes, server.upload_timeout)
        # Some connections always stay free of waiting requests, for /health and for refusals.
        names = [model.name for model in self.models]
        self._connection_shares = QueueShares(connections * 7 // 8, names)
        self._memory_shares = QueueShares(self._allowance.admissible_bytes, names)

    @property
    def state(self) -> str:
        """It is "ok" only when a request would be served."""
        return "draining" if self.draining else self.models.state

    @property
    def queue_bytes(self) -> int:
        return self._allowance.used_bytes

    @property
    def footprint_bytes(self) -> int:
        checker_bytes = self.grammar_checker.resident_bytes if self._shares_host_memory else 0
        return self.models.footprint_bytes + checker_bytes

    def check_available(self) -> None:
        if absent := self.models.default.engine_client.absent:
            raise ApiError(503, "unavailable", f"{absent} Try again.")
        if not self.models.started or self.draining:
            raise ApiError(503, "unavailable", f"The server is {self.state}. Try again.")

    async def generate(
        self, kind: type[GenerationBody], request: Request, reply: ResponseSender
    ) -> None:
        def prepare(data: bytes) -> tuple[ServedModel, PreparedRequest, int, dict[str, str]]:
            body = parse(kind, data, self._limits)
            model = self._route(request, body.model)
            job = PreparedRequest.of(body, model.processor, model.capacity)
            params = {field: body.param(field) for field in ("tools", "output_schema")}
            return model, job, job.bytes, params

        with self._charge(request) as charge:
            model, job, size, params = await self._take_in(request, charge, prepare, queued=True)
            model.check_serves()
            _check_queue(model, job.choices)
            with self._admit(model, charge, size):
                try:
                    job = await self._with_grammars(job, request)
                except BadPrompt as error:
                    raise invalid(str(error), params[error.field]) from None
                model.check_serves()  # again, since the check of a grammar may have taken seconds
                _check_queue(model, job.choices)
                generation = OutputProcessor(job, model, self.metrics, charge)
                writer = job.writer(WriterContext(model.name, model.processor, charge, job.stream))
                await reply.answer(generation, writer, job.stream)

    async def query(self, kind: type[QueryBody], request: Request, reply: ResponseSender) -> None:
        """Answer what needs only the tokenizer."""

        def prepare(data: bytes) -> Raw:
            body = parse(kind, data, self._limits)
            model = self._route(request, body.model)
            return Raw.of(body.answer(model.processor, model.context))

        with self._charge(request) as charge:
            answer = await self._take_in(request, charge, prepare, queued=False)
            with self._admit(request.scope["model"], charge, len(answer.data)):
                await reply.json(answer)

    async def _with_grammars(self, job: PreparedRequest, request: Request) -> PreparedRequest:
        """Return the job with a checked grammar in place of each prompt's description of one."""
        prompts = []
        for prompt in job.prompts:
            if spec := prompt.grammar_spec:
                grammar = await self.grammar_checker.build(spec, request.is_disconnected)
                prompt = replace(prompt, grammar_spec=None, grammar=grammar)
            prompts.append(prompt)
        return replace(job, prompts=prompts)

    @property
    def _limits(self) -> BodyLimits:
        """A body names its model, so it is parsed within the longest context of any."""
        return BodyLimits(max(model.context for model in self.models), self._max_body_bytes)

    def _route(self, request: Request, name: str) -> ServedModel:
        model = request.scope["model"] = self.models.pick(name)
        return model

    @contextmanager
    def _charge(self, request: Request) -> Iterator[Reservation]:
        charge = Reservation(self._allowance)
        try:
            yield charge
        finally:
            charge.close_spools()
            if charge.bytes:
                model = request.scope.get("model", self.models.default)
                model.engine_client.when_caught_up(charge.release)

    async def _take_in(
        self, request: Request, charge: Reservation, prepare: Callable[[bytes], T], queued: bool
    ) -> T:
        self.check_available()
        body = await self._intake.receive(request, charge)
        if queued:  # so that no body is parsed while every queue is full
            _check_queue(max(self.models, key=lambda model: model.free_places), 1)
        return await self._intake.run(body, prepare)

    @contextmanager
    def _admit(self, model: ServedModel, charge: Reservation, size: int) -> Iterator[None]:
        """Give a request one of its model's connections and `size` of its memory, or refuse it."""
        most = self._allowance.admissible_bytes
        if size > most:
            message = (
                f"The request would hold {format_size(size)} while it waits, and one may hold "
                f"{format_size(most)}. Send fewer prompts or choices, or raise server.queue_memory."
            )
            raise ApiError(413, "body_too_large", message)
        if not self._connection_shares.has_room(model.name, 1):
            message = (
                "Too many requests are waiting for this model. Try again. A larger "
                "server.queue_memory allows more connections."
            )
            raise ApiError(429, "queue_full", message)
        if not (self._memory_shares.has_room(model.name, size) and charge.add_within(size, most)):
            message = "The queue's memory is full (server.queue_memory). Try again."
            raise ApiError(429, "queue_full", message)
        with (
            self._connection_shares.hold(model.name, 1),
            self._memory_shares.hold(model.name, size),
        ):
            yield


def _check_queue(model: ServedModel, choices: int) -> None:
    limit = f"batch.parallel + batch.max_queue = {model.places}"
    if choices > model.places:
        raise invalid(f"{choices} choices are more than {limit}. Ask for fewer.", "n")
    if choices > model.free_places:
        raise ApiError(429, "queue_full", f"The queue is full ({limit}). Try again.")
