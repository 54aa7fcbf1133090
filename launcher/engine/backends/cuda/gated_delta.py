"""Prefill Qwen's gated delta layers with one kernel before the scan, and one after it.

mlx-lm's code passes over q, k and v five times: to join them to the history, for the convolution,
for SiLU, to part them and for their norms. A few tokens are still left to that code, which a CUDA
graph fuses by itself.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda import chunked_scan
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.backends.cuda.recurrent import SlotsView
from launcher.engine.backends.cuda.tiling import MAX_GRAPH_TOKENS
from launcher.engine.model.cache_specs import Recurrence
from launcher.engine.model.mlx_lm_compat import GatedDeltaNet, Qwen3NextGatedDeltaNet, compute_g
from launcher.engine.model.patches.ssm import Scan
from launcher.engine.model.patching import patch, set_private_attr

_MIXERS = (GatedDeltaNet, Qwen3NextGatedDeltaNet)
_HEAD_SIZES = (32, 64, 128, 256)
_HEADERS = "rows elementwise gated_delta"
_THREADS = 128
_BLOCK_VALUES = 8 * _THREADS  # a thread loads 16 bytes
_SPAN_TOKENS = 32  # that one thread of the convolution takes
QK_EPS = 1e-6  # which mlx-lm writes into the layer's code


def speed_up_gated_delta(model: nn.Module) -> None:
    """Patch the gated delta layers whose heads the kernels can take."""
    for mixer in model.modules():
        if isinstance(mixer, _MIXERS) and {mixer.head_k_dim, mixer.head_v_dim} <= {*_HEAD_SIZES}:
            set_private_attr(mixer, "_has_prefill_kernels", True)
            patch(mixer, _forward)


def has_prefill_kernels(module: nn.Module) -> bool:
    return "_has_prefill_kernels" in vars(module)


def _forward(
    call: Callable[..., mx.array], mixer: Any, x: mx.array, mask: Any = None, cache: Any = None
) -> mx.array:
    """Run the layer, on the kernels if the pass is long and the CUDA store holds its state."""
    is_long = math.prod(x.shape[:-1]) > MAX_GRAPH_TOKENS and isinstance(cache, SlotsView)
    # Like the chunked scan, the convolution here knows nothing of draft tokens.
    if not (is_long and chunked_scan.should_use(cache.recurrence, cache.layout)):
        return call(mixer, x, mask, cache)
    qkv, gate, b, a = _project(mixer, x)
    q, k, v = convolve_heads(cache, qkv, mixer.conv1d.weight)
    decay = compute_g(mixer.A_log, a, mixer.dt_bias)
    heads = cache.scan(Scan(q, k, v, decay, mx.sigmoid(b), delta=True))
    output = mixer.out_proj(normalize_heads(heads, mixer.norm, gate).flatten(-2).astype(x.dtype))
    group = getattr(mixer, "sharding_group", None)
    return output if group is None else mx.distributed.all_sum(output, group=group)


def _project(mixer: Any, x: mx.array) -> tuple[mx.array, ...]:
    """Return q, k and v side by side, the output's gate, and the inputs of the gain and decay."""
    if isinstance(mixer, GatedDeltaNet):
        return mixer.in_proj_qkv(x), mixer.in_proj_z(x), mixer.in_proj_b(x), mixer.in_proj_a(x)
    *qkv, gate, b, a = mixer.fix_query_key_value_ordering(
        mixer.in_proj_qkvz(x), mixer.in_proj_ba(x)
    )
    return mx.concatenate([heads.flatten(-2) for heads in qkv], axis=-1), gate, b, a


def convolve_heads(view: SlotsView, qkv: mx.array, weight: mx.array) -> list[mx.array]:
    """Return q, k and v as the scan takes them, and update each sequence's history."""
    recurrence = view.recurrence
    num_heads, value_size, key_size = recurrence.matrices
    key_shape = *qkv.shape[:-1], recurrence.key_heads, key_size
    query_lens = view.layout.query_lens
    return _convolve_kernel(recurrence)(
        [qkv.astype(recurrence.dtype), weight.astype(recurrence.dtype), view.table],
        [key_shape, key_shape, (*qkv.shape[:-1], num_heads, value_size)],
        [recurrence.dtype] * 3,
        [view.index],
        (
            math.ceil(recurrence.channels / _BLOCK_VALUES),
            math.ceil(max(query_lens) / _SPAN_TOKENS),
            len(query_lens),
        ),
    )


def normalize_heads(heads: mx.array, norm: Any, gate: mx.array) -> mx.array:
    """Return `rms_norm(heads) * norm.weight * silu(gate)`."""
    head_size = heads.shape[-1]
    inputs = [array.astype(heads.dtype) for array in (heads, norm.weight, gate)]
    grid = math.ceil(heads.size / _BLOCK_VALUES), 1, 1
    kernel = _norm_kernel(heads.dtype, head_size, norm.eps)
    return kernel(inputs, [heads.shape], [heads.dtype], [heads.size // head_size], grid)[0]


@cache
def _convolve_kernel(recurrence: Recurrence) -> Kernel:
    num_heads, value_size, key_size = recurrence.matrices
    sizes = f"{recurrence.key_heads * key_size}, {num_heads * value_size}, {key_size}"
    body = f"""convolve_heads<{is_bf16(recurrence.dtype)}, {sizes}, {recurrence.taps},
        {_SPAN_TOKENS}>((uint4*)x, (uint4*)weight, (uint4*)q, (uint4*)k, (uint4*)v, (Row*)table,
        layer * {recurrence.bytes}ll + {recurrence.matrix_bytes}, {QK_EPS}f);"""
    return Kernel(_HEADERS, ["x", "weight", "table", "q", "k", "v"], ["layer"], _THREADS, body)


@cache
def _norm_kernel(dtype: mx.Dtype, head_size: int, eps: float) -> Kernel:
    body = f"""normalize_heads<{is_bf16(dtype)}, {head_size}>(
        (uint4*)x, (uint4*)weight, (uint4*)gate, (uint4*)out, heads, {float(eps)!r}f);"""
    return Kernel(_HEADERS, ["x", "weight", "gate", "out"], ["heads"], _THREADS, body)
