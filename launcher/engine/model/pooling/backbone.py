"""What the transformers of pooling models share: their interface, and attention in blocks."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.memory.pooling_spec import QUERY_BLOCK

# By transformers' names. The GELUs are looked up late, since the CPU backend stands in for them.
ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "gelu": lambda x: nn.gelu(x),
    "gelu_new": lambda x: nn.gelu_approx(x),
    "gelu_pytorch_tanh": lambda x: nn.gelu_approx(x),
    "relu": nn.relu,
    "silu": nn.silu,
}
FULL = "full_attention"
SLIDING = "sliding_attention"


class Backbone(nn.Module):
    """A transformer from right-padded tokens to their last hidden states.

    Like mlx-lm's models it has `layers`, `make_cache` and a `cache` argument, so that the backends
    can prepare it.
    """

    layers: list[nn.Module]

    def __call__(
        self,
        tokens: mx.array,
        is_token: mx.array | None = None,
        is_document: mx.array | None = None,
        cache: object = None,
    ) -> mx.array:
        """`is_token` is False at padding, and `is_document` is True in a pair's second text."""
        raise NotImplementedError

    def make_cache(self) -> list[Any]:
        return []


class Encoder(Backbone):
    """A backbone of our own, whose attention goes both ways. It is built from a config.json."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()

    @staticmethod
    def first_position(config: dict[str, Any]) -> int:
        """Return the position of a text's first token. Earlier positions cannot be used."""
        return 0

    @staticmethod
    def rename(key: str) -> str:
        """Return the path in a `PoolingModel` of a checkpoint's tensor."""
        raise NotImplementedError

    @staticmethod
    def make_classifier(config: dict[str, Any]) -> tuple[str, nn.Module]:
        """Return a cross-encoder's pooling mode, and its module from that vector to a score."""
        raise ValueError(f"{config['model_type']} has no classifier")


def split_heads(x: mx.array, num_heads: int) -> mx.array:
    return x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def rope_theta(config: dict[str, Any], layer_type: str, older_key: str, default: float) -> float:
    """Return a kind of layer's rotary base, which transformers 5 moved into `rope_parameters`."""
    parameters = (config.get("rope_parameters") or {}).get(layer_type) or {}
    scaling = config.get("rope_scaling") or parameters
    if scaling.get("rope_type", scaling.get("type", "default")) != "default":
        raise ValueError("scaled rotary positions are not supported")
    return float(parameters.get("rope_theta") or config.get(older_key) or default)


def bidirectional_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    is_token: mx.array | None,
    window: int | None = None,
) -> mx.array:
    """Attend to a text's real tokens: all of them, or those at most `window` positions away."""
    length = keys.shape[2]

    def attend(block: slice) -> mx.array:
        seen = slice(0, length)
        mask = None if is_token is None else is_token[:, None, None, :]
        if window is not None and window < length - 1:
            seen = slice(max(block.start - window, 0), min(block.stop + window, length))
            distances = mx.arange(block.start, block.stop)[:, None] - mx.arange(
                seen.start, seen.stop
            )
            mask = mx.abs(distances) <= window
            if is_token is not None:
                # Padding may attend to padding. With no key at all its output would be NaN.
                mask = mask & (is_token[:, None, None, seen] | ~is_token[:, None, block, None])
        return mx.fast.scaled_dot_product_attention(
            queries[:, :, block], keys[:, :, seen], values[:, :, seen], scale=scale, mask=mask
        )

    return in_query_blocks(attend, length)


def in_query_blocks(attend: Callable[[slice], mx.array], length: int) -> mx.array:
    """Run attention on one block of queries at a time.

    Where attention is not fused it builds the matrix of scores, which would otherwise grow with the
    square of a text's length.
    """
    if length <= QUERY_BLOCK:
        return attend(slice(0, length))
    outputs = []
    for start in range(0, length, QUERY_BLOCK):
        outputs.append(attend(slice(start, min(start + QUERY_BLOCK, length))))
        mx.eval(outputs[-1])
    return mx.concatenate(outputs, axis=2)
