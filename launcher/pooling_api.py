"""The Python API of pooling models: embed or rerank in the caller's process."""

import os
import re
import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import ClassVar, NamedTuple

import numpy as np

from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import PoolingParams, Request
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.memory.pooling_spec import Task
from launcher.planning.plan import Plan
from launcher.text.pooling_processor import Frame, Limit, PoolingProcessor
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt

_TEXTS_AT_ONCE = 512  # tokenized, and sorted by length, together
_SURROGATE = re.compile("[\ud800-\udfff]")


class RankedDocument(NamedTuple):
    """A document's place in the list that was given, and its score."""

    index: int  # type: ignore[assignment]  # the name in /v1/rerank, though tuples have a method
    relevance_score: float


class _PoolingModel:
    """Loads a plan's model. Create it before importing MLX.

    The whole process counts against the budget.
    """

    _task: ClassVar[Task]

    def __init__(self, plan: Plan) -> None:
        plan.check_runs_in_process(self._task)
        config = EngineConfig.from_plan(plan)
        prepare_process(config)
        from launcher.engine.core.pooling_startup import start_pooling_engine

        (folder,) = fetch_models(plan.settings)
        model_spec = plan.fit.model_spec
        tokenizer = Processor.from_settings(folder, model_spec, plan.settings).tokenizer
        self._processor = PoolingProcessor(tokenizer, model_spec)
        gauge = make_gauge(plan.hardware, this_host({}))
        self._engine, _ = start_pooling_engine(config, folder, lambda: gauge([os.getpid()]))
        self._request_ids = count()

    def _limit(self, truncate: bool) -> Limit:
        return Limit(self._engine.capacity.max_model_len, truncate, "truncate=True")

    def _run(self, texts: Sequence[str], frame: Frame, limit: Limit, size: int) -> np.ndarray:
        """Return a float32 row of `size` numbers for each text."""
        if isinstance(texts, str):
            raise BadPrompt(f"{frame.field} is one string. Give a list of them.", frame.field)
        for index, text in enumerate(texts):
            _check_text(text, f"{frame.field}[{index}]")
        outputs = np.empty((len(texts), size), np.float32)
        inputs: Iterator[array[int]] = self._processor.encode(texts, frame, limit)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            tokens = array("i")
            lengths = array("i")
            for text_tokens in islice(inputs, _TEXTS_AT_ONCE):
                tokens += text_tokens
                lengths.append(len(text_tokens))
            params = PoolingParams(lengths, size, frame.prefix_len, self._processor.label_tokens)
            pooled = self._pool(Request(next(self._request_ids), tokens, pooling=params))
            outputs[start : start + len(lengths)] = np.frombuffer(pooled, "f").reshape(-1, size)
        return outputs

    def _pool(self, request: Request) -> bytes:
        """Step the engine until it has finished one request."""
        engine = self._engine
        engine.add(request)
        try:
            while not (outputs := engine.step()):
                if not engine.busy:
                    time.sleep(POLL_SECONDS)
        finally:
            engine.cancel(request.id)
        (output,) = outputs
        if failure := output.failure:
            raise (LaunchError if failure.code == "engine_error" else DoesNotFit)(failure.message)
        return output.pooled


class Embedder(_PoolingModel):
    """Loads a plan's embedding model, and turns texts into vectors."""

    _task = "embed"

    def embed(
        self,
        texts: Sequence[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """Return a float32 array with one vector for each text.

        `dimensions` keeps only the start of each vector. `prompt_name` names one of the model's
        prompts, such as "query". A text that is too long is refused, unless `truncate` is set.
        """
        frame = self._processor.embedding_frame(prompt_name)
        size = self._processor.output_size(dimensions)
        return self._run(texts, frame, self._limit(truncate), size)


class Reranker(_PoolingModel):
    """Loads a plan's reranker, and orders documents by their relevance to a query."""

    _task = "rerank"

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[RankedDocument]:
        """Return the `top_n` most relevant documents, or all of them, with the best first.

        A document that is too long is refused, unless `truncate` is set.
        """
        if top_n is not None and top_n < 1:
            raise BadPrompt(f"top_n is {top_n}. Use 1 or more.", "top_n")
        _check_text(query, "query")
        limit = self._limit(truncate)
        frame = self._processor.rerank_frame(query, instruction, limit)
        scores = self._run(documents, frame, limit, 1)[:, 0]
        order = np.argsort(-scores, kind="stable")[:top_n]
        return [RankedDocument(int(index), float(scores[index])) for index in order]


def _check_text(text: object, name: str) -> None:
    if not isinstance(text, str) or _SURROGATE.search(text):
        raise BadPrompt(f"{name} is not text. Give a string of valid Unicode.", name)
