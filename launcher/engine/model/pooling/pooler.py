"""Turn a batch of texts into one vector or one score each: a backbone, a pooling and a head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.pooling.backbone import Backbone
from launcher.memory.pooling_spec import DenseSpec, PoolingSpec

DENSE_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


class TextBatch(NamedTuple):
    """Texts that are padded on the right to one length."""

    tokens: np.ndarray  # [texts, length]
    lengths: np.ndarray
    prefix_lens: np.ndarray  # how many of each text's tokens are its prompt, or a pair's query
    label_tokens: Sequence[int]  # "yes" and "no", for a decoder that reranks

    @classmethod
    def of(
        cls,
        texts: Sequence[Sequence[int]],
        prefix_lens: Sequence[int] = (),
        label_tokens: Sequence[int] = (),
        shape: tuple[int, int] | None = None,
    ) -> "TextBatch":
        """Pad texts to `shape`, or to the longest of them. A row of padding counts as one token."""
        tokens = np.zeros(shape or (len(texts), max(map(len, texts))), np.int32)
        lengths = np.ones(len(tokens), np.int32)
        for row, text in enumerate(texts):
            tokens[row, : len(text)] = text
            lengths[row] = len(text)
        padded_prefix_lens = np.zeros_like(lengths)
        padded_prefix_lens[: len(prefix_lens)] = prefix_lens
        return cls(tokens, lengths, padded_prefix_lens, label_tokens)


def _select(hidden_states: mx.array, positions: np.ndarray) -> mx.array:
    indices = mx.array(positions.astype(np.int32))[:, None, None]
    return mx.take_along_axis(hidden_states, indices, axis=1)[:, 0].astype(mx.float32)


def _weighted_sum(hidden_states: mx.array, weights: np.ndarray, divisors: np.ndarray) -> mx.array:
    factors = (weights / np.maximum(divisors, 1)[:, None]).astype(np.float32)
    return (hidden_states * mx.array(factors)[..., None]).sum(axis=1)


def _first_token(hidden_states: mx.array, is_pooled: np.ndarray) -> mx.array:
    return _select(hidden_states, is_pooled.argmax(axis=1))


def _last_token(hidden_states: mx.array, is_pooled: np.ndarray) -> mx.array:
    return _select(hidden_states, is_pooled.shape[1] - 1 - is_pooled[:, ::-1].argmax(axis=1))


def _maximum(hidden_states: mx.array, is_pooled: np.ndarray) -> mx.array:
    masked = mx.where(mx.array(is_pooled)[..., None], hidden_states, -mx.inf)
    return masked.max(axis=1).astype(mx.float32)


def _mean(hidden_states: mx.array, is_pooled: np.ndarray) -> mx.array:
    return _weighted_sum(hidden_states, is_pooled, is_pooled.sum(axis=1))


def _sum_over_root_length(hidden_states: mx.array, is_pooled: np.ndarray) -> mx.array:
    return _weighted_sum(hidden_states, is_pooled, np.sqrt(is_pooled.sum(axis=1)))


def _mean_weighted_by_position(hidden_states: mx.array, is_pooled: np.ndarray) -> mx.array:
    weights = is_pooled * np.arange(1, is_pooled.shape[1] + 1)
    return _weighted_sum(hidden_states, weights, weights.sum(axis=1))


# Each takes the hidden states and a mask of the tokens to pool, and returns float32.
POOLING_MODES: dict[str, Callable[[mx.array, np.ndarray], mx.array]] = {
    "cls": _first_token,
    "lasttoken": _last_token,
    "max": _maximum,
    "mean": _mean,
    "mean_sqrt_len_tokens": _sum_over_root_length,
    "weightedmean": _mean_weighted_by_position,
}


class Dense(nn.Module):
    """A linear layer and an activation, with the names of sentence-transformers' module."""

    def __init__(self, spec: DenseSpec) -> None:
        super().__init__()
        self.linear = nn.Linear(spec.in_features, spec.out_features, spec.bias)
        self.activation = DENSE_ACTIVATIONS[spec.activation]()

    def __call__(self, pooled: mx.array) -> mx.array:
        return self.activation(self.linear(pooled))


class PoolingModel(nn.Module):
    """An embedding model or a reranker. Vectors are normalized later, once cut to their size."""

    def __init__(
        self, backbone: Backbone, modes: Sequence[str], head: nn.Module, pooling_spec: PoolingSpec
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.pooling_spec = pooling_spec
        self._poolings = [POOLING_MODES[mode] for mode in modes]

    def __call__(self, batch: TextBatch) -> mx.array:
        """Return a float32 array with a row for each text."""
        pooling_spec = self.pooling_spec
        positions = np.arange(batch.tokens.shape[1])
        is_token = positions < batch.lengths[:, None]
        follows_prefix = positions >= batch.prefix_lens[:, None]
        hidden_states = self.backbone(
            mx.array(batch.tokens),
            None if is_token.all() else mx.array(is_token),
            mx.array(follows_prefix) if pooling_spec.task == "rerank" else None,
        )
        is_pooled = is_token if pooling_spec.include_prompt else is_token & follows_prefix
        pooled = [pooling(hidden_states, is_pooled) for pooling in self._poolings]
        output = self.head(mx.concatenate(pooled, axis=-1))
        if pooling_spec.scores_tokens:
            logits = self.backbone.logits_of(output, mx.array(batch.label_tokens))
            output = logits[:, :1] - logits[:, 1:].sum(axis=1, keepdims=True)  # "no" is optional
        return mx.sigmoid(output) if pooling_spec.sigmoid else output
