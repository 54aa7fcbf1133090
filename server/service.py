"""The handlers behind the POST routes: receive a request, reserve its memory and run it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request

from launcher.engine.protocol.images import Pixels
from launcher.memory.pooling_spec import Task
from launcher.planning.memory_estimate import QUEUE_BYTES_PER_TOKEN
from launcher.planning.plan import Plan
from launcher.settings.sizes import format_size
from launcher.text.prompt import BadPrompt
from server.api.common.bodies import BodyLimits, parse
from server.api.common.encoding import Raw
from server.api.common.errors import ApiError, invalid
from server.api.common.options import GenerationBody
from server.api.common.writer import WriterContext
from server.api.pooling import PoolingBody
from server.api.routes import paths_for
from server.api.tokenizer import QueryBody
from server.http.connections import CONNECTION_BYTES, MAX_CONNECTIONS, ConnectionLimiter
from server.http.queue_shares import QueueShares
from server.http.request_memory import QueueMemory, Reservation
from server.metrics import Metrics
from server.models.manager import IdleModelManager, ModelManager
from server.models.registry import ModelRegistry, SingleModelRegistry
from server.models.served_model import ServedModel
from server.requests.grammar_checker import GrammarChecker
from server.requests.input_processor import InputProcessor
from server.requests.intake import Body, Intake
from server.requests.output_processor import OutputProcessor
from server.requests.pooling_request import PoolingOutputProcessor, PreparedTexts
from server.requests.prepared_request import PreparedRequest
from server.requests.response import ResponseSender

_MIN_CONNECTIONS = 8

T = TypeVar("T")


class Service:
    """Holds the server's models and limits.

    Half of server.queue_memory is for connections, and half for what their requests hold.
    """

    def __init__(self, plan: Plan) -> None:
        settings = plan.settings.server
        half_queue_bytes = (settings.queue_memory or 0) // 2
        self.models = _make_registry(plan)
        self.draining = False
        self._sees_images = any(model.image_loader for model in self.models)
        self._shares_host_memory = plan.hardware.shared
        connections = min(
            max(half_queue_bytes // CONNECTION_BYTES, _MIN_CONNECTIONS), MAX_CONNECTIONS
        )
        self.connection_limiter = ConnectionLimiter(connections, settings.upload_timeout)
        context = max(model.plan.fit.context_limit for model in self.models if model.plan.model)
        self._queue_memory = QueueMemory(half_queue_bytes + QUEUE_BYTES_PER_TOKEN * context)
        self.grammar_checker = GrammarChecker(settings.grammar_memory or 0)
        self.metrics = Metrics(plan, self.models, self._queue_memory, lambda: self.footprint_bytes)
        self._max_body_bytes = settings.max_body or 0
        self._input_processor = InputProcessor(self._max_body_bytes, settings.upload_timeout)
        # Some connections always stay free of waiting requests, for /health and for refusals.
        names = [model.name for model in self.models]
        self._connection_shares = QueueShares(connections * 7 // 8, names)
        self._memory_shares = QueueShares(self._queue_memory.admissible_bytes, names)

    @property
    def state(self) -> str:
        """What /health reports. It is "ok" only when a request would be served."""
        return "draining" if self.draining else self.models.state

    @property
    def queue_bytes(self) -> int:
        return self._queue_memory.used_bytes

    @property
    def footprint_bytes(self) -> int:
        checker_bytes = self.grammar_checker.resident_bytes if self._shares_host_memory else 0
        return self.models.footprint_bytes + checker_bytes

    def check_available(self) -> None:
        """Raise a 503 while the server is starting, stopping or missing a rank of its cluster."""
        if missing_rank := self.models.default.engine_client.missing_rank:
            raise ApiError(503, "unavailable", f"{missing_rank} Try again.")
        if not self.models.started or self.draining:
            raise ApiError(503, "unavailable", f"The server is {self.state}. Try again.")

    async def generate(
        self, body_type: type[GenerationBody], request: Request, sender: ResponseSender
    ) -> None:
        """Handle a request for completions, in the protocol that `body_type` belongs to."""

        def read(data: bytes) -> tuple[GenerationBody, ServedModel]:
            body = parse(body_type, data, self._limits)
            model = self._route(request, body.model)
            self._check_task(model, "generate")
            return body, model

        def prepare(
            body: GenerationBody, model: ServedModel, pictures: Sequence[Pixels]
        ) -> tuple[ServedModel, PreparedRequest, int, dict[str, str]]:
            prepared = PreparedRequest.of(body, model.processor, model.capacity, pictures)
            params = {field: body.param(field) for field in ("tools", "output_schema")}
            return model, prepared, prepared.bytes, params

        with self._reserve(request) as reservation:
            model, prepared, size_bytes, params = await self._receive_and_prepare(
                request, reservation, Intake(read, prepare, self._check_any_queue)
            )
            model.check_available()
            _check_queue(model, prepared.choices)
            with self._admit(model, reservation, size_bytes):
                try:
                    prepared = await self._with_grammars(prepared, request)
                except BadPrompt as error:
                    raise invalid(str(error), params[error.field]) from None
                model.check_available()  # again, since checking a grammar can take seconds
                _check_queue(model, prepared.choices)
                output_processor = OutputProcessor(prepared, model, self.metrics, reservation)
                writer = prepared.writer(
                    WriterContext(model.name, model.processor, reservation, prepared.stream)
                )
                await sender.answer(output_processor, writer, prepared.stream)

    async def pool(
        self, body_type: type[PoolingBody], request: Request, sender: ResponseSender
    ) -> None:
        """Handle a request to embed or to rerank."""

        def read(data: bytes) -> tuple[PoolingBody, ServedModel]:
            body = parse(body_type, data, self._limits)
            model = self._route(request, body.model, body.task)
            self._check_task(model, body.task)
            return body, model

        def prepare(
            body: PoolingBody, model: ServedModel, _: Sequence[Pixels]
        ) -> tuple[ServedModel, PreparedTexts, int]:
            queue_bytes = self._queue_memory.admissible_bytes
            prepared = PreparedTexts.of(body, model.pooling_processor, model.context, queue_bytes)
            return model, prepared, prepared.bytes

        with self._reserve(request) as reservation:
            model, prepared, size_bytes = await self._receive_and_prepare(
                request, reservation, Intake(read, prepare, self._check_any_queue)
            )
            with closing(prepared.stash):
                model.check_available()
                _check_queue(model, 1)
                with self._admit(model, reservation, size_bytes):
                    await sender.answer_pooled(PoolingOutputProcessor(prepared, model, reservation))

    async def query(
        self, body_type: type[QueryBody], request: Request, sender: ResponseSender
    ) -> None:
        """Handle a request that needs only the tokenizer, such as counting tokens."""

        def read(data: bytes) -> tuple[QueryBody, ServedModel]:
            body = parse(body_type, data, self._limits)
            return body, self._route(request, body.model)

        def prepare(body: QueryBody, model: ServedModel, _: Sequence[Pixels]) -> Raw:
            return Raw.of(body.answer(model.processor, model.context))

        with self._reserve(request) as reservation:
            result = await self._receive_and_prepare(request, reservation, Intake(read, prepare))
            with self._admit(request.scope["model"], reservation, len(result.data)):
                await sender.json(result)

    async def _with_grammars(self, prepared: PreparedRequest, request: Request) -> PreparedRequest:
        """Return the request with a checked grammar in place of each prompt's GrammarSpec."""
        prompts = []
        for prompt in prepared.prompts:
            if spec := prompt.grammar_spec:
                grammar = await self.grammar_checker.build(spec, request.is_disconnected)
                prompt = replace(prompt, grammar_spec=None, grammar=grammar)
            prompts.append(prompt)
        return replace(prepared, prompts=prompts)

    @property
    def _limits(self) -> BodyLimits:
        """The limits for parsing a body. Its model is not known yet, so the longest applies."""
        return BodyLimits(max(model.context for model in self.models), self._max_body_bytes)

    def _route(self, request: Request, name: str, task: Task = "generate") -> ServedModel:
        model = request.scope["model"] = self.models.pick(name, task)
        return model

    def _check_task(self, model: ServedModel, task: Task) -> None:
        """Raise a 400 unless the model does `task`, saying where it and the request belong."""
        if model.task in (task, None):
            return
        assert model.task
        message = (
            f"The model {model.name} cannot serve this route: its task is {model.task} "
            f"(model.task), so it serves {', '.join(paths_for(model.task))}."
        )
        if others := [other.name for other in self.models if other.task == task]:
            message += f" For this route, set `model` to {' or '.join(others)}."
        raise ApiError(400, "wrong_task", message, "model")

    @contextmanager
    def _reserve(self, request: Request) -> Iterator[Reservation]:
        """Open a request's reservation, and release it once the engine has dropped the request."""
        reservation = Reservation(self._queue_memory)
        try:
            yield reservation
        finally:
            reservation.close_spools()
            if reservation.bytes:
                model = request.scope.get("model", self.models.default)
                model.engine_client.when_caught_up(reservation.release)

    async def _receive_and_prepare(
        self, request: Request, reservation: Reservation, intake: Intake[Body, T]
    ) -> T:
        self.check_available()
        return await intake.run(self._input_processor, request, reservation, self._sees_images)

    def _check_any_queue(self) -> None:
        _check_queue(max(self.models, key=lambda model: model.free_queue_slots), 1)

    @contextmanager
    def _admit(
        self, model: ServedModel, reservation: Reservation, size_bytes: int
    ) -> Iterator[None]:
        """Give a request a connection and memory from its model's share, or refuse it."""
        max_bytes = self._queue_memory.admissible_bytes
        if size_bytes > max_bytes:
            message = (
                f"The request would hold {format_size(size_bytes)} while it waits, and one may "
                f"hold {format_size(max_bytes)}. Send fewer prompts or choices, or raise "
                "server.queue_memory."
            )
            raise ApiError(413, "body_too_large", message)
        if not self._connection_shares.has_room(model.name, 1):
            message = (
                "Too many requests are waiting for this model. Try again. A larger "
                "server.queue_memory allows more connections."
            )
            raise ApiError(429, "queue_full", message)
        if not (
            self._memory_shares.has_room(model.name, size_bytes)
            and reservation.add_within(size_bytes, max_bytes)
        ):
            message = "The queue's memory is full (server.queue_memory). Try again."
            raise ApiError(429, "queue_full", message)
        with (
            self._connection_shares.hold(model.name, 1),
            self._memory_shares.hold(model.name, size_bytes),
        ):
            yield


def _make_registry(plan: Plan) -> ModelRegistry:
    if plan.multi_model:
        return ModelManager(plan, plan.multi_model)
    return IdleModelManager(plan) if plan.settings.model.idle_timeout else SingleModelRegistry(plan)


def _check_queue(model: ServedModel, choices: int) -> None:
    """Raise a 400 if so many choices can never be queued, and a 429 if they cannot be now."""
    limit = f"batch.parallel + batch.max_queue = {model.queue_slots}"
    if choices > model.queue_slots:
        raise invalid(f"{choices} choices are more than {limit}. Ask for fewer.", "n")
    if choices > model.free_queue_slots:
        raise ApiError(429, "queue_full", f"The queue is full ({limit}). Try again.")
