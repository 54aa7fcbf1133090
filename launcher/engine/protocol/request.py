"""The engine's requests and outputs. They are plain data, because they cross processes."""

import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from launcher.engine.protocol.images import ImageItem
from launcher.memory.grammars import Grammar
from launcher.text.parsing.reasoning_format import ReasoningMarkers

Finish = Literal["stop", "length"]
FailureCode = Literal[
    "context_length_exceeded",
    "memory_pressure",
    "engine_error",
    "schema_too_complex",
    "unavailable",
]


@dataclass(frozen=True, eq=False)
class LogitBias(Mapping[int, float]):
    """A mapping from token id to bias, held in two arrays: an eighth of a dict's memory."""

    tokens: "array[int]"  # in ascending order
    amounts: "array[float]"

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        tokens = sorted(biases)
        return cls(array("i", tokens), array("f", [biases[token] for token in tokens]))

    def __getitem__(self, token: int) -> float:
        index = bisect_left(self.tokens, token)
        if index == len(self.tokens) or self.tokens[index] != token:
            raise KeyError(token)
        return self.amounts[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are sampled. The defaults are greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # how many alternatives to report beside each token
    thinking_budget: int | None = None  # the most tokens of reasoning before it is closed
    min_tokens: int = 0  # this many tokens come before any stop token

    @classmethod
    def over(cls, defaults: Mapping[str, Any], **options: Any) -> "SamplingParams":
        """Override a model's `defaults` with each option that is not None.

        Without a seed, a random one is drawn.
        """
        overrides = {key: value for key, value in options.items() if value is not None}
        values = {"seed": secrets.randbits(63), **defaults, **overrides}
        values["top_k"] = max(values.get("top_k", 0), 0)
        if (values.get("thinking_budget") or 0) < 0:  # a request's way to lift the default
            values["thinking_budget"] = None
        return cls(**values)

    @property
    def uses_history(self) -> bool:
        """Whether a penalty makes sampling depend on the earlier tokens."""
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def is_plain_greedy(self) -> bool:
        """Whether sampling is only an argmax of the raw logits."""
        needs_processing = self.uses_history or self.logit_bias or self.logprobs is not None
        return self.temperature == 0 and not needs_processing


class PoolingParams(NamedTuple):
    """How a request's tokens divide into texts, each of which gets one vector or one score."""

    lengths: "array[int]"  # of each text, in tokens
    dimensions: int  # how many numbers of each text's output to keep
    prefix_len: int = 0  # how many of a text's first tokens are its prompt, or a pair's query
    label_tokens: tuple[int, ...] = ()  # "yes" and "no", for a decoder that reranks


@dataclass(frozen=True)
class Request:
    """One completion to generate. An HTTP request with `n` choices makes `n` of these.

    For a pooling model, `prompt` is several texts' tokens, and `pooling` is set.
    """

    id: int
    prompt: Sequence[int]
    max_tokens: int | None = None  # None: until the context is full
    sampling: SamplingParams = SamplingParams()
    stop_tokens: frozenset[int] = frozenset()
    boundaries: tuple[int, ...] = ()  # where chat messages end; the prompt cache snapshots there
    group: int | None = None  # the same for all choices of an HTTP request, for fair scheduling
    prompt_logprobs: bool = False  # with as many alternatives as `sampling.logprobs`
    grammar: Grammar | None = None  # constrains the completion; the checker has accepted it
    cache_salt: str = ""  # requests with different salts share no cached prefix
    pooling: PoolingParams | None = None
    reasoning_markers: ReasoningMarkers | None = None  # None if the completion cannot reason
    mm_items: tuple[ImageItem, ...] = ()  # the prompt's pictures, in order

    @property
    def is_plain_greedy(self) -> bool:
        """Whether every token is an argmax of the raw logits, which nothing ever masks."""
        sampling = self.sampling
        has_budget = self.reasoning_markers and sampling.thinking_budget is not None
        return sampling.is_plain_greedy and not (self.grammar or has_budget or sampling.min_tokens)


class Token(NamedTuple):
    """A token id with, if requested, its logprob and the top (token id, logprob) pairs."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Failure:
    """Why a request was refused or could not finish. The client is shown `message`."""

    code: FailureCode
    message: str


class EngineOutput(NamedTuple):
    """One output of a request: a sampled token, prompt logprobs, vectors, or a failure."""

    request_id: int
    token: Token | None = None
    finish: Finish | None = None
    failure: Failure | None = None
    cached_tokens: int = 0
    # The next run of prompt logprobs. They start at the second token, and precede the completion.
    prompt_tokens: Sequence[Token] = ()
    pooled: bytes = b""  # of a pooling request: each text's float32 output, in order

    @property
    def is_last(self) -> bool:
        return bool(self.finish or self.failure)
