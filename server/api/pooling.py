"""POST /v1/embeddings in OpenAI's shape, and POST /v1/rerank in Cohere's and Jina's."""

import base64
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator
from pydantic_core import to_json

from launcher.memory.pooling_spec import Task
from launcher.text.pooling_processor import Frame, Limit, PoolingProcessor
from server.api.common.bodies import Many, Refusals, RoutedBody
from server.api.common.encoding import GrowingList, Json, Raw
from server.api.common.errors import invalid
from server.http.request_memory import Stash

MAX_TEXTS = 16_384  # in one request

Texts = Annotated[Many[str], Field(min_length=1, max_length=MAX_TEXTS)]


class PoolingWriter(ABC):
    """Writes one response: `add` for each text's output, in order, and then `response`."""

    @abstractmethod
    def add(self, index: int, output: np.ndarray, answer: GrowingList) -> None:
        """Take one text's float32 output. `answer` is the list that the response will hold."""

    def finish(self, answer: GrowingList) -> None:  # noqa: B027
        """Complete `answer`, once every output is known."""

    @abstractmethod
    def response(self, answer: GrowingList, model: str, num_tokens: int) -> Json: ...


class PoolingBody(RoutedBody):
    """A request for one output for each of its texts."""

    task: ClassVar[Task]

    # As in vLLM: -1 cuts a longer text to the model's limit, and a count cuts it to that.
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None

    def limit(self, max_model_len: int) -> Limit:
        if self.truncate_prompt_tokens is None:
            return Limit(max_model_len)
        if self.truncate_prompt_tokens == -1:
            return Limit(max_model_len, truncates=True)
        return Limit(min(self.truncate_prompt_tokens, max_model_len), truncates=True)

    @property
    @abstractmethod
    def texts(self) -> Sequence[str]: ...

    @abstractmethod
    def frame(self, processor: PoolingProcessor, limit: Limit) -> Frame:
        """Return what surrounds each text. Raise BadPrompt for a bad request."""

    def output_size(self, processor: PoolingProcessor) -> int:
        return 1

    @abstractmethod
    def writer(self, stash: Stash) -> PoolingWriter:
        """Return the response's writer, which may put what it needs of the body in `stash`."""


class EmbeddingBody(PoolingBody):
    """The request body of POST /v1/embeddings."""

    task = "embed"
    ids_field = "input"
    refused: ClassVar[Refusals] = {
        "messages": ("`messages` here (use `input`)", []),
        "add_special_tokens": ("`add_special_tokens`", [True]),
        "normalize": ("`normalize` (the model's own files decide)", []),
        "embed_dtype": ("`embed_dtype`", ["float32"]),
        "truncation_side": ("`truncation_side`", ["right"]),
        "input_type": ("`input_type` (use `prompt_name`)", []),
    }

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        """Refuse token ids. Nothing shows whose they are, and any would give a plausible vector."""
        first = next(iter(value), None) if isinstance(value, list) else None
        is_packed = any(isinstance(item, dict) and "packed_ids" in item for item in (value, first))
        if is_packed or type(first) in (int, list):
            message = (
                "`input` holds token ids, which may be another tokenizer's. Send text. In "
                "LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False."
            )
            raise invalid(message, "input")
        return [value] if isinstance(value, str) else value

    @property
    def texts(self) -> Sequence[str]:
        return self.input

    def frame(self, processor: PoolingProcessor, limit: Limit) -> Frame:
        return processor.embedding_frame(self.prompt_name)

    def output_size(self, processor: PoolingProcessor) -> int:
        return processor.output_size(self.dimensions)

    def writer(self, stash: Stash) -> PoolingWriter:
        return EmbeddingWriter(self.encoding_format == "base64")


@dataclass(frozen=True)
class EmbeddingWriter(PoolingWriter):
    """Encodes each vector as it arrives."""

    as_base64: bool

    def add(self, index: int, output: np.ndarray, answer: GrowingList) -> None:
        embedding = base64.b64encode(output.tobytes()) if self.as_base64 else output.tolist()
        answer.add(Raw(to_json({"object": "embedding", "index": index, "embedding": embedding})))

    def response(self, answer: GrowingList, model: str, num_tokens: int) -> Json:
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return {"object": "list", "model": model, "data": answer, "usage": usage}


class RerankBody(PoolingBody):
    """The request body of POST /v1/rerank."""

    task = "rerank"
    refused: ClassVar[Refusals] = {
        "max_tokens_per_doc": ("`max_tokens_per_doc` (use `truncate_prompt_tokens`)", []),
        "max_chunks_per_doc": ("`max_chunks_per_doc`", [1]),
        "rank_fields": ("`rank_fields`", [[], ["text"]]),
        "truncation_side": ("`truncation_side`", ["right"]),
    }

    query: str
    documents: Texts
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all, as in vLLM
    return_documents: bool = False
    instruction: str | None = None

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        """Take a document's text out of the object {"text": ...}."""
        if not isinstance(value, list):
            return value
        return [item.get("text", item) if isinstance(item, dict) else item for item in value]

    @property
    def texts(self) -> Sequence[str]:
        return self.documents

    def frame(self, processor: PoolingProcessor, limit: Limit) -> Frame:
        return processor.rerank_frame(self.query, self.instruction, limit)

    def writer(self, stash: Stash) -> PoolingWriter:
        spans = np.zeros((len(self.documents) if self.return_documents else 0, 2), np.int64)
        for span, document in zip(spans, self.documents, strict=False):
            span[:] = stash.append(json.dumps({"text": document}).encode())
        return RerankWriter(np.zeros(len(self.documents), np.float32), self.top_n, stash, spans)


@dataclass(frozen=True)
class RerankWriter(PoolingWriter):
    """Collects the scores, and then lists the best documents first."""

    scores: np.ndarray
    top_n: int
    stash: Stash
    document_spans: np.ndarray  # where each document's JSON is in `stash`, if they are returned

    def add(self, index: int, output: np.ndarray, answer: GrowingList) -> None:
        self.scores[index] = output[0]

    def finish(self, answer: GrowingList) -> None:
        for index in np.argsort(-self.scores, kind="stable")[: self.top_n or None].tolist():
            result: Json = {"index": index, "relevance_score": float(self.scores[index])}
            if len(self.document_spans):
                result["document"] = Raw(self.stash.read(*self.document_spans[index].tolist()))
            answer.add(result)

    def response(self, answer: GrowingList, model: str, num_tokens: int) -> Json:
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        response_id = f"rerank-{secrets.token_hex(12)}"
        return {"id": response_id, "model": model, "results": answer, "usage": usage}
