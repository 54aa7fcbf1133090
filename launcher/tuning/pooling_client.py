"""Benchmark a model that embeds or reranks. Its speed is counted in input tokens."""

import json
import time
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from typing import Any

from launcher.tuning.client import TIMEOUT_SECONDS, Client, failed_outcome
from launcher.tuning.results import Sample
from launcher.tuning.workloads import WORKLOADS, BenchRequest, Workload

TEXTS_PER_REQUEST = 16
_QUERY = "what is the way"


class EmbeddingClient(Client):
    """Sends requests of several texts, each as long as the workload's prompt."""

    _task = "embed"
    _path = "/v1/embeddings"
    _texts_field = "input"

    def body(self, request: BenchRequest, seed: str) -> dict[str, Any]:
        seeds = [f"{seed} {index}" for index in range(TEXTS_PER_REQUEST)]
        texts = [self.prompt(request, text_seed) for text_seed in seeds]
        return self._make_body("", 0) | {self._texts_field: texts}

    def complete(
        self,
        body: dict[str, Any],
        connection: HTTPConnection | None = None,
        leave_after: int | None = None,
    ) -> Sample:
        """Send one request, and time its whole answer."""
        sample = Sample(time.perf_counter())
        try:
            with closing(connection or self._connection(TIMEOUT_SECONDS)) as link:
                link.request("POST", self._root + self._path, json.dumps(body), self._headers)
                with link.getresponse() as response:
                    data = response.read()
            if response.status != 200:
                sample.outcome = failed_outcome(response.status)
                sample.detail = f"{response.status} {data[:400].decode(errors='replace')}"
                return sample
            sample.arrivals.append(time.perf_counter())
            sample.tokens = json.loads(data)["usage"]["total_tokens"]
            sample.prompt_tokens = sample.tokens
            sample.outcome = "ok"
        except (OSError, HTTPException, ValueError, LookupError) as error:
            sample.detail = f"{type(error).__name__}: {error}"
        return sample

    def _make_body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        # A text's length is only estimated, so one at the model's limit may need cutting.
        options = {"encoding_format": "base64", "truncate_prompt_tokens": -1}
        return {"model": self.model, "input": [prompt], **options}


class RerankClient(EmbeddingClient):
    """Sends those texts as documents, with a short query."""

    _task = "rerank"
    _path = "/v1/rerank"
    _texts_field = "documents"

    def _make_body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        options = {"query": _QUERY, "truncate_prompt_tokens": -1}
        return {"model": self.model, "documents": [prompt], **options}


def client_type(task: str) -> type[Client]:
    """Return the class of client that loads a model with this task."""
    return {"embed": EmbeddingClient, "rerank": RerankClient}.get(task, Client)


def pooling_workload(workload: Workload, max_length: int) -> Workload:
    """Return a workload with no answer tokens, and with no text longer than `max_length`."""
    long_tokens = min(workload.long_tokens or WORKLOADS[workload.name], max_length)
    prompt_tokens = min(workload.prompt_tokens, max_length)
    return replace(workload, prompt_tokens=prompt_tokens, max_tokens=0, long_tokens=long_tokens)
