"""The interface of a backend's sampler: `SamplingMetadata` goes in, and `SamplerOutput` comes out.

Every sampler computes the same thing for a row of logits:

1. Add the bias, apply the penalties, and set the tokens that the mask forbids to -inf.
   Log-probabilities are those of this result.
2. Find the lowest logit that top-k, then top-p, and min-p all keep. Tokens that tie with it stay.
3. Walk the kept tokens in the order of their ids, to the fraction `uniform` of their probability.

So a row's token depends neither on the other rows nor on the sampler, up to rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import mlx.core as mx
import numpy as np

from launcher.engine.protocol.request import Token

Upload = Callable[[np.ndarray], mx.array]
Column = TypeVar("Column")

NO_TOKEN = 2**32 - 1  # marks a row whose logits were NaN or infinite


class Readable(Protocol):
    """An array, or a copy of one that is on its way to the host."""

    def tolist(self) -> Any:
        """Wait for the values, and return them."""


class Acceptance(NamedTuple):
    """The outcome of a verification for each of its sequences, as the device has it."""

    rows: mx.array  # the last row whose sampled token is valid
    num_rejected: mx.array  # how many rows follow that one
    # The valid sampled tokens, padded on the left with NO_TOKEN.
    tokens: mx.array


class UniformChoice(NamedTuple):
    """The random numbers of rows whose positions only the device knows."""

    candidates: np.ndarray  # several for each row, in float32
    indices: mx.array  # in int32; a row takes the candidate at its index plus `offset`
    offset: int


class RowParams(NamedTuple, Generic[Column]):
    """The sampling parameters of one row or, as arrays, of all. They are stored as float32."""

    temperature: Column  # 0 for greedy decoding
    top_k: Column  # 0 for no limit
    top_p: Column
    log_min_p: Column
    uniform: Column  # the row's random number, in [0, 1]
    repetition_penalty: Column
    frequency_penalty: Column
    presence_penalty: Column
    bias_row: Column  # in `SamplingMetadata.biases`
    # How many input tokens, ending with this row's own, are in the completion but not in `counts`.
    num_pending: Column


class TokenCounts(NamedTuple):
    """The distinct tokens that each row's penalties apply to, one row after another."""

    row_lengths: np.ndarray
    token_ids: np.ndarray
    # Twice the token's count in the completion, plus 1 if it is in the prompt.
    occurrences: np.ndarray


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample each row of a step's logits. NumPy arrays are on the host."""

    vocab_size: int  # the logits may have more columns, which are padding
    table: np.ndarray = field(default_factory=lambda: np.empty(0))  # a `RowParams` for each row
    num_logprobs: Sequence[int | None] = ()  # for each row, the number of alternatives to report
    counts: TokenCounts | None = None  # None if no row has a penalty
    input_ids: mx.array | None = None  # each row's input token; None if no row has pending tokens
    biases: mx.array | None = None  # rows of logit biases; the first is all zeros
    masks: np.ndarray | None = None  # a bit for each token of each row, in 32-bit words
    # Set only for drafts that are made on a `GraphRunner`'s `Acceptance`. It replaces `uniform`.
    # `input_ids` then has several columns, in which NO_TOKEN counts for nothing.
    uniforms: UniformChoice | None = None

    @property
    def all_greedy(self) -> bool:
        """Whether every row takes the argmax of its logits as they are, and so has no table."""
        return not len(self.table)

    @property
    def params(self) -> RowParams[np.ndarray]:
        return RowParams(*self.table.T)

    @property
    def max_logprobs(self) -> int | None:
        """The most alternatives that a row reports, or None if no row has log-probabilities."""
        return max((count for count in self.num_logprobs if count is not None), default=None)


@dataclass(frozen=True)
class SamplerOutput:
    """Sampled tokens, as arrays that the device may still be computing."""

    tokens: mx.array  # the next step's input
    # A copy for the host, with NO_TOKEN for failed rows. On CUDA, a read moves an array's buffer.
    host_tokens: Readable
    # For each row, in float32: the token's log-probability, the ids of the `max_logprobs` most
    # likely tokens in descending order, and their log-probabilities.
    logprobs: Readable | None = None
    num_logprobs: Sequence[int | None] = ()

    @property
    def arrays(self) -> list[mx.array]:
        results = self.tokens, self.host_tokens, self.logprobs
        return [result for result in results if isinstance(result, mx.array)]

    def downloaded(self, start_download: Callable[[mx.array], Readable]) -> "SamplerOutput":
        """Return the same output, with what the host reads on its way there."""
        host_tokens, logprobs = self.host_tokens, self.logprobs
        if isinstance(logprobs, mx.array):
            logprobs = start_download(logprobs)
        if isinstance(host_tokens, mx.array):
            host_tokens = start_download(host_tokens)
        return replace(self, host_tokens=host_tokens, logprobs=logprobs)

    def read(self) -> list[Token | None]:
        """Wait for the device, and return each row's token, or None if its logits were NaN."""
        token_ids = self.host_tokens.tolist()
        tokens = [None if token_id == NO_TOKEN else Token(token_id) for token_id in token_ids]
        if self.logprobs is None:
            return tokens
        for row, (logprob, *top) in enumerate(self.logprobs.tolist()):
            count = self.num_logprobs[row]
            if tokens[row] and count is not None:
                alternatives = zip(map(int, top[:count]), top[len(top) // 2 :], strict=False)
                tokens[row] = Token(token_ids[row], logprob, tuple(alternatives))
        return tokens


class Sampler(Protocol):
    """One backend's implementation of sampling."""

    def __call__(
        self, logits: mx.array, metadata: SamplingMetadata, upload: Upload
    ) -> SamplerOutput:
        """Build the graph that samples one token from each row of `logits`, without waiting."""
