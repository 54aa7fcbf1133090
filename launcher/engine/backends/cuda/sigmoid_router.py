"""Run DeepSeek's kind of router, which GLM and Kimi share, as one matmul and one routing launch.

It scores the experts with a sigmoid, and adds a bias that affects only which are chosen. It may
first limit the choice to the best few groups of experts.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.cuda.formats import Matrix
from launcher.engine.backends.cuda.fused_moe import GatedExperts
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.backends.cuda.moe_router import MAX_TOP_K, launch_router, router_kernel
from launcher.engine.backends.pattern_match import Floats, compile_disabled, is_close, random_values
from launcher.engine.model.patching import child_modules, patch, set_private_attr

_BIAS = "e_score_correction_bias"
_TRIAL_TOKENS = 16
_MAX_GROUPS = 32  # each takes one lane of a warp


class _RouterSpec(NamedTuple):
    """What a router computes. The names are those of its attributes in mlx-lm."""

    top_k: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float


@dataclass(frozen=True)
class _Router:
    spec: _RouterSpec
    matmul: Matmul
    experts: GatedExperts


def fuse_sigmoid_router(block: nn.Module, dtype: mx.Dtype) -> None:
    """Patch the router of `block`, if it has one of this kind beside experts on the kernels."""
    children = child_modules(block)
    experts = [child._experts for child in children if hasattr(child, "_experts")]
    gates = [child for child in children if child.keys() == {"weight", _BIAS}]
    if len(experts) != 1 or len(gates) != 1:
        return
    (gate,) = gates
    matrix = Matrix.from_layer(gate, dtype)
    if matrix and (spec := _recognize(gate)):
        set_private_attr(gate, "_mixture", _Router(spec, Matmul([matrix]), experts[0]))
        patch(gate, _route)


def _route(call: Callable[..., Any], gate: Any, x: mx.array) -> Any:
    """Return each token's experts and their scores, and tell the experts how they are grouped."""
    router: _Router = gate._mixture
    if not router.matmul.accepts(x):
        return call(gate, x)
    logits = router.matmul.partial_sums(x)
    *batch_shape, num_splits, num_experts = logits.shape
    groups, scores = launch_router(
        _kernel(router.spec, num_experts, num_splits),
        [logits, gate[_BIAS].astype(mx.float32)],
        (*batch_shape, router.spec.top_k),
        mx.float32,
        num_experts,
    )
    router.experts.next_groups = groups
    return groups.choices, scores


def _recognize(gate: nn.Module) -> _RouterSpec | None:
    """Guess a router's spec from its attributes, and confirm that by running it on test values."""
    if not all(hasattr(gate, name) for name in _RouterSpec._fields):
        return None
    spec = _RouterSpec(*(getattr(gate, name) for name in _RouterSpec._fields))
    num_experts = len(gate.weight)
    if None in spec or spec.top_k > MAX_TOP_K or spec.n_group > _MAX_GROUPS:
        return None
    spec = spec._replace(norm_topk_prob=spec.norm_topk_prob and spec.top_k > 1)
    logits = random_values(0, num_experts, _TRIAL_TOKENS)
    bias = random_values(1, num_experts) / 4
    trial_gate = copy.copy(gate)
    try:
        with mx.stream(mx.cpu), compile_disabled():
            trial_gate["weight"] = mx.array(logits)
            trial_gate[_BIAS] = mx.array(bias)
            choices, scores = map(np.array, trial_gate(mx.eye(_TRIAL_TOKENS)))
        actual = np.zeros_like(logits.T)
        np.put_along_axis(actual, choices.astype(int), scores, -1)
        expected = _reference(spec, logits.T, bias)
    except (AttributeError, TypeError, ValueError):
        return None
    return spec if is_close(actual, expected, spec.routed_scaling_factor) else None


def _reference(spec: _RouterSpec, logits: Floats, bias: Floats) -> Floats:
    """Return each token's score for every expert, which is 0 unless that expert is chosen."""
    scores = 1 / (1 + np.exp(-logits))
    ranked = (scores + bias).reshape(len(logits), spec.n_group, -1)
    group_scores = np.sort(ranked)[..., -2:].sum(-1)
    is_kept = np.argsort(np.argsort(-group_scores)) < spec.topk_group
    ranked = (ranked * is_kept[..., None]).reshape(scores.shape)
    scores *= np.argsort(np.argsort(-ranked, kind="stable")) < spec.top_k
    total = scores.sum(-1, keepdims=True) if spec.norm_topk_prob else 1
    return np.asarray(scores / total * spec.routed_scaling_factor)


@cache
def _kernel(spec: _RouterSpec, num_experts: int, num_splits: int) -> Kernel:
    choose = f"""choose_by_sigmoid<{num_experts}, {spec.top_k}, {spec.n_group}, {spec.topk_group},
        {num_splits}, {int(spec.norm_topk_prob)}>((float*)logits, (float*)bias, tokens,
        {float(spec.routed_scaling_factor)!r}f, (unsigned*)choices, (float*)scores);"""
    return router_kernel(["logits", "bias"], choose, num_experts, spec.top_k)
