"""Fuse the routing of mixture-of-experts blocks that use a softmax and a top-k into one launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.cuda.fused_moe import GatedExperts
from launcher.engine.backends.cuda.moe_router import MAX_TOP_K, route, weighted_sum
from launcher.engine.backends.pattern_match import (
    Floats,
    is_close,
    random_values,
    run_trial,
    stub_layer,
)
from launcher.engine.model.patching import patch, set_private_attr

_TRIAL_TOKENS = 16


@dataclass(frozen=True)
class _ChildNames:
    """The names of a block's children. A shared expert takes every token, and may have a gate."""

    experts: str
    router: str
    shared: str | None
    shared_gate: str | None


@dataclass(frozen=True)
class _MoeSpec:
    """What a recognized block computes."""

    names: _ChildNames
    top_k: int
    renormalized: bool  # the softmax is over the top-k logits only


def fuse_routing(block: nn.Module) -> None:
    """Patch `block` if it routes by softmax and top-k. Leave any other module as it is."""
    names = _find_children(block)
    spec = _recognize(block, names) if names else None
    if spec:
        set_private_attr(block, "_mixture", spec)
        patch(block, _fused_forward)


def _fused_forward(
    call: Callable[..., mx.array], block: Any, x: mx.array, *args: Any, **kwargs: Any
) -> Any:
    """Run a recognized block: route, run the experts, sum them, and add any shared expert."""
    spec: _MoeSpec = block._mixture
    names = spec.names
    experts: GatedExperts = block[names.experts]._experts
    if args or kwargs or not experts.inner.accepts(x):
        return call(block, x, *args, **kwargs)
    logits = block[names.router](x).astype(x.dtype)
    groups, scores = route(logits, spec.top_k, spec.renormalized)
    routed = weighted_sum(experts(x, groups), scores)
    if names.shared is None:
        return routed
    shared = block[names.shared](x)
    if names.shared_gate:
        shared = shared * mx.sigmoid(block[names.shared_gate](x))
    return routed + shared


def _find_children(block: nn.Module) -> _ChildNames | None:
    """Identify a block's children by type and shape, or return None if they do not fit."""
    children = {name: value for name, value in block.items() if value is not None}
    experts = next((name for name, child in children.items() if hasattr(child, "_experts")), None)
    if experts is None or not all(isinstance(child, nn.Module) for child in children.values()):
        return None
    num_experts = children.pop(experts).down_proj.num_experts

    def take(num_outputs: int) -> str | None:
        """Remove a linear layer of this width from `children`, and return its name."""
        for name, child in children.items():
            if (
                isinstance(child, nn.Linear | nn.QuantizedLinear)
                and len(child.weight) == num_outputs
            ):
                del children[name]
                return str(name)
        return None

    router = take(num_experts)
    shared_gate = take(1)
    if router is None or len(children) > 1 or (shared_gate and not children):
        return None
    return _ChildNames(experts, router, next(iter(children), None), shared_gate)


def _recognize(block: nn.Module, names: _ChildNames) -> _MoeSpec | None:
    """Run `block` on test values, and return its spec if it matches softmax top-k routing."""
    mlp = block[names.experts]
    num_experts = mlp.down_proj.num_experts
    width = mlp._experts.inner.inputs
    x, shared = random_values(0, 2, _TRIAL_TOKENS, 1, width)
    logits = random_values(1, _TRIAL_TOKENS, 1, num_experts)
    gate = random_values(2, _TRIAL_TOKENS, 1, 1)
    expert_factors = random_values(3, num_experts, width)
    seen_top_k = []

    def experts(expert_input: Floats, indices: Any) -> Floats:
        seen_top_k.append(indices.shape[-1])
        return stub_layer(x, x)(expert_input)[..., None, :] * expert_factors[indices]

    child_outputs = {names.router: logits, names.shared: shared, names.shared_gate: gate}
    stubs = {name: stub_layer(x, output) for name, output in child_outputs.items() if name}
    result = run_trial(block, {**stubs, names.experts: experts}, x)
    if len(seen_top_k) != 1 or seen_top_k[0] > MAX_TOP_K:
        return None
    top_k = seen_top_k[0]
    top_experts = np.argsort(logits)[..., -top_k:]
    scores = np.exp(np.take_along_axis(logits, top_experts, -1))
    routed = x * (expert_factors[top_experts] * scores[..., None]).sum(-2)
    if names.shared_gate:
        shared_term = shared / (1 + np.exp(-gate))
    else:
        shared_term = shared if names.shared else np.zeros_like(shared)
    for renormalized, softmax_terms in ((True, scores), (False, np.exp(logits))):
        if is_close(result, routed / softmax_terms.sum(-1, keepdims=True) + shared_term):
            return _MoeSpec(names, top_k, renormalized)
    return None
