"""One model behind the server: its plan, its tokenizer and the client of its engine."""

import asyncio
import gc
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
from launcher.memory.image_decoding import DecodeLimits
from launcher.memory.pooling_spec import Task
from launcher.planning.plan import Plan
from launcher.text.pooling_processor import PoolingProcessor
from launcher.text.processor import Processor
from server.models.engine_client import EngineClient
from server.requests.image_loader import ImageLoader

T = TypeVar("T")


class ServedModel:
    """What the request handlers need of a model."""

    processor: Processor  # set by `prepare`
    pooling_processor: PoolingProcessor  # set by `prepare`, if the model embeds or reranks
    is_one_of_several = False  # log lines then name the model

    def __init__(self, name: str, plan: Plan) -> None:
        self.name = name
        self.plan = plan
        self.failures = 0
        self.failure: str | None = None  # the latest error, until the model next loads
        self.image_loader: ImageLoader | None = None  # None unless the model sees images
        if plan.model and (vision := plan.fit.model_spec.vision):
            media = plan.settings.media
            limits = DecodeLimits.of(vision, media.decode_memory or 0)
            self.image_loader = ImageLoader(limits, media.allowed_hosts)
        files = [self.image_loader.store.fileno()] if self.image_loader else []
        self.engine_client = EngineClient(plan.settings.server.stall_timeout, files)

    @property
    def task(self) -> Task | None:
        """What the model does, or None for a model that was left out of the plan."""
        return self.plan.fit.model_spec.task if self.plan.model else None

    @property
    def capacity(self) -> Capacity:
        """The capacity that its latest engine measured, or the planned one before any has."""
        engine_info = self.engine_client.engine_info
        return engine_info.capacity if engine_info else self._planned

    @property
    def context(self) -> int:
        """The longest request in tokens, or 0 for a model that was left out of the plan."""
        return self.capacity.max_model_len if self.plan.model else 0

    @cached_property
    def _planned(self) -> Capacity:
        return Capacity.of(EngineConfig.from_plan(self.plan), self.plan.fit.costs)

    @property
    def queue_slots(self) -> int:
        """How many choices may be running or waiting at once."""
        batch = self.plan.settings.batch
        return batch.parallel + batch.max_queue

    @property
    def free_queue_slots(self) -> int:
        return self.queue_slots - len(self.engine_client.inflight)

    @property
    def state(self) -> str:
        engine_client = self.engine_client
        if engine_client.missing_rank:
            return "waiting for a rank"
        if not engine_client.ready:
            return "restarting" if engine_client.engine_info else "loading"
        return "ok" if engine_client.stats.accepting else "short of memory"

    def check_available(self) -> None:
        """Raise if a request should be refused rather than wait. A single model never raises."""

    async def prepare(self) -> Start:
        """Fetch the model's files and load its tokenizer, and return the engine's first message.

        This comes before any engine starts, since it briefly takes memory that weights need later.
        """
        return await _in_background(self._prepare)

    def _prepare(self) -> Start:
        plan = self.plan
        folders = fetch_models(plan.settings, plan.fit.model_spec.files)
        shun_pytorch()
        with reading_unchanged(folders[0], plan.fit.model_spec):
            self.processor = Processor.from_settings(folders[0], plan.fit.model_spec, plan.settings)
        vocabulary = None
        if plan.fit.model_spec.pooling:
            self.pooling_processor = PoolingProcessor(self.processor.tokenizer, plan.fit.model_spec)
        else:
            vocabulary = self.processor.vocabulary
        label = f"{self.name}: " if self.is_one_of_several else ""
        start = Start(EngineConfig.from_plan(plan), folders, vocabulary, label=label)
        # A large body can trigger a full collection. Over the tokenizer's libraries, that would
        # stall every stream for a tenth of a second.
        gc.collect()
        gc.freeze()
        trim_heap()
        return start


def _in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Run `work` on a daemon thread, so that the process can exit in the middle of a download."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
