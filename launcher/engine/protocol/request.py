"""What goes into the engine and what comes out: plain data that crosses processes."""

import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from launcher.memory.grammars import Grammar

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
    """Logit biases in an eighth of a dict's memory."""

    tokens: "array[int]"  # in rising order
    amounts: "array[float]"

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        tokens = sorted(biases)
        return cls(array("i", tokens), array("f", [biases[token] for token in tokens]))

    def __getitem__(self, token: int) -> float:
        at = bisect_left(self.tokens, token)
        if at == len(self.tokens) or self.tokens[at] != token:
            raise KeyError(token)
        return self.amounts[at]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class SamplingParams:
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

    @classmethod
    def over(cls, defaults: Mapping[str, Any], **options: Any) -> "SamplingParams":
        """A model's defaults, under every option that is not None."""
        given = {key: value for key, value in options.items() if value is not None}
        merged = {"seed": secrets.randbits(63), **defaults, **given}
        merged["top_k"] = max(merged.get("top_k", 0), 0)
        return cls(**merged)

    @property
    def uses_history(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def is_plain_greedy(self) -> bool:
        extras = self.uses_history or self.logit_bias or self.logprobs is not None
        return self.temperature == 0 and not extras


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Sequence[int]
    max_tokens: int | None = None  # None: until the context is full
    sampling: SamplingParams = SamplingParams()
    stop_tokens: frozenset[int] = frozenset()
    boundaries: tuple[int, ...] = ()  # where messages end: the places for prompt-cache snapshots
    group: int | None = None  # the choices of one HTTP request share it, and take turns as one
    prompt_logprobs: bool = False  # with as many alternatives as `sampling.logprobs`
    grammar: Grammar | None = None  # the answer is held to it; it has passed the checker
    cache_salt: str = ""  # requests with different salts share no cached prefix


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Failure:
    code: FailureCode
    message: str


class EngineOutput(NamedTuple):
    """One token of an answer, the failure that ends it, or log-probabilities of the prompt."""

    request_id: int
    token: Token | None = None
    finish: Finish | None = None
    failure: Failure | None = None
    cached_tokens: int = 0
    prompt_tokens: Sequence[Token] = ()  # the next of them, from the second on, before the answer

    @property
    def is_last(self) -> bool:
        return bool(self.finish or self.failure)
