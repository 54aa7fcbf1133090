"""Running a plain pre-norm transformer block in nine launches.

A decode step on CUDA is bound by the host's time for each operation, reshapes included. This folds
the reshapes, the residual sums and the activation into the products.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu

from launcher.engine.backends.cuda.linear import LINEARS, attach
from launcher.engine.backends.cuda.paged import PagedView
from launcher.engine.backends.cuda.products import MAX_ROWS, Ending, Matrix, Product
from launcher.engine.model.hooks import intercept
from launcher.engine.model.views import Causal, Fetched

_BLOCK = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj", "rope"}
_GATED = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class _Fused:
    head_size: int
    qkv: Product
    out: Product
    gated: tuple[Product, Product] | None  # None where the MLP is another kind, such as experts


def fuse_blocks(model: nn.Module, head_size: int) -> None:
    for layer in model.layers:
        if looks_plain(layer) and not is_fused(layer) and _is_plain_block(layer, head_size):
            attention = layer.self_attn
            qkv = _product([attention.q_proj, attention.k_proj, attention.v_proj], "plain")
            if qkv and (out := _product([attention.o_proj], "residual")):
                attach(layer, "_fused", _Fused(head_size, qkv, out, _gated(layer.mlp)))
                intercept(layer, _block)


def looks_plain(layer: nn.Module) -> bool:
    """As far as its parts can tell. Only loaded weights can show that it also computes so."""
    return set(layer.children()) == _BLOCK and set(layer.self_attn.children()) >= _ATTENTION


def is_fused(layer: nn.Module) -> bool:
    return hasattr(layer, "_fused")


def _block(
    call: Callable[..., mx.array], layer: Any, x: mx.array, *args: Any, **kwargs: Any
) -> Any:
    given = [
        value
        for value in (*args, *kwargs.values())
        if value is not None and not isinstance(value, Causal)
    ]
    view, fused, rows = given[0] if len(given) == 1 else None, layer._fused, len(x)
    if not isinstance(view, PagedView) or not view.layout.packed or rows > MAX_ROWS:
        return call(layer, x, *args, **kwargs)
    size, attention = fused.head_size, layer.self_attn
    shapes = [(rows, width // size, 1, size) for width in fused.qkv.widths]
    q, k, v = fused.qkv(layer.input_layernorm(x), shapes)
    q, k = _rotate(attention, q, k, view.offset)
    mixed = view.launch(q, k, v, attention.scale, (rows, 1, fused.qkv.widths[0]))
    (x,) = fused.out(mixed, [x.shape], x)
    normed = layer.post_attention_layernorm(x)
    if fused.gated is None:
        return x + layer.mlp(normed)
    inner, outer = fused.gated
    return outer(inner(normed, [(rows, 1, inner.widths[0])])[0], [x.shape], x)[0]


def _rotate(attention: Any, q: mx.array, k: mx.array, offset: Any) -> tuple[mx.array, mx.array]:
    if "q_norm" in attention:
        q, k = attention.q_norm(q), attention.k_norm(k)
    return attention.rope(q, offset=offset), attention.rope(k, offset=offset)


class _Witness:
    """A cache that records what attention is given, and hands the queries back."""

    def __init__(self) -> None:
        self.offset = mx.array([1, 100_003])
        self.seen: list[Any] = []

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Fetched, Fetched]:
        def attend(queries: mx.array, scale: float, *_: Any) -> mx.array:
            self.seen = [queries, keys, values, mx.array(scale)]
            return queries

        return Fetched(attend), Fetched(attend)


def _is_plain_block(layer: Any, head_size: int) -> bool:
    """Names prove nothing: the layer's own code must give exactly what the plain form gives."""
    try:
        attention, witness = layer.self_attn, _Witness()
        x = _trial_input(layer.input_layernorm.weight.size, layer.input_layernorm.weight.dtype)
        own = layer(x, None, cache=witness)
        normed = layer.input_layernorm(x)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (project(normed).reshape(len(x), -1, 1, head_size) for project in projections)
        q, k = _rotate(attention, q, k, witness.offset)
        x = x + attention.o_proj(q.reshape(len(x), 1, -1))
        plain = [
            q,
            k,
            v,
            mx.array(attention.scale),
            x + layer.mlp(layer.post_attention_layernorm(x)),
        ]
        pairs = zip([*witness.seen, own], plain, strict=True)
        same = mx.stack([mx.array_equal(left, right) for left, right in pairs]).all()
    except (AttributeError, TypeError, ValueError):
        return False
    return bool(same) and not any(
        "clip" in name and value for name, value in vars(attention).items()
    )


def _gated(mlp: Any) -> tuple[Product, Product] | None:
    if set(mlp.children()) != set(_GATED) or any("bias" in mlp[name] for name in _GATED):
        return None
    gate, up, down = (mlp[name] for name in _GATED)
    inner, outer = _product([gate, up], "swiglu"), _product([down], "residual")
    if not inner or not outer:
        return None
    x = 32 * _trial_input(inner.format.inputs, inner.format.dtype)  # large enough to meet a clamp
    return (inner, outer) if mx.array_equal(mlp(x), down(swiglu(gate(x), up(x)))) else None


def _product(layers: list[nn.Module], ending: Ending) -> Product | None:
    matrices = [m for layer in layers if isinstance(layer, LINEARS) and (m := Matrix.of(layer))]
    alike = len(matrices) == len(layers) and len({matrix.format for matrix in matrices}) == 1
    return Product(matrices, ending) if alike else None


def _trial_input(width: int, dtype: mx.Dtype) -> mx.array:
    return mx.random.normal((2, 1, width), key=mx.random.key(0)).astype(dtype)
