"""Fused per-head RMS norms for the prefill of gated delta layers.

MLX's norm gives each head its own thread block, which reaches a fifth of the memory bandwidth, and
takes another pass for the scale or the gate. Here each norm is one pass.
"""

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.backends.cuda.tiling import MAX_GRAPH_TOKENS
from launcher.engine.model.mlx_lm_compat import Qwen3NextRMSNormGated
from launcher.engine.model.patching import patch, patched, set_private_attr

_HEAD_SIZES = (32, 64, 128, 256)
_THREADS = 256
_VALUES_PER_THREAD = 8  # 16-bit values in one 16-byte load


def speed_up_head_norms(model: nn.Module) -> None:
    """Patch the norms of q, k and the output in Qwen's gated delta layers."""
    for module in model.modules():
        norm = module.get("norm")
        python_module = sys.modules.get(type(module).__module__)
        if type(norm) is Qwen3NextRMSNormGated and hasattr(python_module, "normalize_qk"):
            set_private_attr(norm, "_has_norm_kernel", True)
            patch(norm, _gated_norm)
            patch(module, _mixer_forward)


def _mixer_forward(call: Callable[..., Any], mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run the layer with mlx-lm's `normalize_qk` patched, for this call only."""
    with patched([sys.modules[type(mixer).__module__]], _normalize_qk, "normalize_qk"):
        return call(mixer, *args, **kwargs)


def _normalize_qk(
    call: Callable[..., Any], q: mx.array, k: mx.array, *, inv_scale: float, eps: float
) -> Any:
    if not (_should_use_kernel(q) and _should_use_kernel(k)):
        return call(q, k, inv_scale=inv_scale, eps=eps)
    rms_eps = eps * inv_scale**2
    return _normalize(q, rms_eps, inv_scale**2), _normalize(k, rms_eps, inv_scale)


def _gated_norm(
    call: Callable[..., mx.array], norm: Any, x: mx.array, gate: mx.array | None = None
) -> mx.array:
    if gate is None or not _should_use_kernel(x) or gate.shape != x.shape:
        return call(norm, x, gate)
    if not x.dtype == gate.dtype == norm.weight.dtype:
        return call(norm, x, gate)
    return _normalize(x, norm.eps, 1.0, norm.weight, gate)


def _should_use_kernel(x: mx.array) -> bool:
    """Return whether the kernel should normalize `x`.

    A few tokens are left to MLX's operations, which a CUDA graph fuses with their neighbours.
    """
    num_tokens = math.prod(x.shape[:-2])
    return num_tokens > MAX_GRAPH_TOKENS and x.dtype.size == 2 and x.shape[-1] in _HEAD_SIZES


def _normalize(x: mx.array, eps: float, scale: float, *weight_and_gate: mx.array) -> mx.array:
    """Return `rms_norm(x) * scale`, times `weight * silu(gate)` if those are given."""
    head_size = x.shape[-1]
    kernel = _kernel(x.dtype, head_size, eps, scale, bool(weight_and_gate))
    grid = math.ceil(x.size / (_VALUES_PER_THREAD * _THREADS)), 1, 1
    return kernel([x, *weight_and_gate], [x.shape], [x.dtype], [x.size // head_size], grid)[0]


@cache
def _kernel(dtype: mx.Dtype, head_size: int, eps: float, scale: float, gated: bool) -> Kernel:
    arrays = ["x", "weight", "gate", "out"] if gated else ["x", "out"]
    weight_and_gate = "(uint4*)weight, (uint4*)gate" if gated else "nullptr, nullptr"
    body = f"""normalize_heads<{is_bf16(dtype)}, {head_size}>(
        (uint4*)x, {weight_and_gate}, (uint4*)out, heads, {float(eps)!r}f, {scale!r}f);"""
    return Kernel("rows head_norms", arrays, ["heads"], _THREADS, body)
