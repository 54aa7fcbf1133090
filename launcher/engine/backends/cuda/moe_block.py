"""Mixture-of-experts blocks whose router is a softmax and a top-k: those take one launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.backends.cuda.fused_moe import GatedExperts
from launcher.engine.backends.cuda.moe_router import MAX_CHOSEN, route, weighted_sum
from launcher.engine.backends.cuda.pattern_match import Floats, agree, answering, noise, run_trial
from launcher.engine.model.patching import patch, set_private_attr

_TRIAL_TOKENS = 16


@dataclass(frozen=True)
class _Parts:
    """The names of a block's children. A shared expert takes every token, and may have a gate."""

    experts: str
    router: str
    shared: str | None
    shared_gate: str | None


@dataclass(frozen=True)
class _Mixture:
    parts: _Parts
    chosen: int
    renormalized: bool


def fuse_routing(block: nn.Module) -> None:
    """Does nothing to a module that computes anything else."""
    if (parts := _find_parts(block)) and (mixture := _recognize(block, parts)):
        set_private_attr(block, "_mixture", mixture)
        patch(block, _mix)


def _mix(call: Callable[..., mx.array], block: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
    mixture: _Mixture = block._mixture
    parts = mixture.parts
    experts: GatedExperts = block[parts.experts]._experts
    if args or kwargs or not experts.inner.takes(x):
        return call(block, x, *args, **kwargs)
    logits = block[parts.router](x).astype(x.dtype)
    batches, scores = route(logits, mixture.chosen, mixture.renormalized)
    mixed = weighted_sum(experts(x, batches), scores)
    if parts.shared is None:
        return mixed
    shared = block[parts.shared](x)
    return mixed + (
        shared * mx.sigmoid(block[parts.shared_gate](x)) if parts.shared_gate else shared
    )


def _find_parts(block: nn.Module) -> _Parts | None:
    children = {name: value for name, value in block.items() if value is not None}
    experts = next((name for name, child in children.items() if hasattr(child, "_experts")), None)
    if experts is None or not all(isinstance(child, nn.Module) for child in children.values()):
        return None
    count = children.pop(experts).down_proj.num_experts

    def take(outputs: int) -> str | None:
        for name, child in children.items():
            if isinstance(child, nn.Linear | nn.QuantizedLinear) and len(child.weight) == outputs:
                del children[name]
                return str(name)
        return None

    router, shared_gate = take(count), take(1)
    if router is None or len(children) > 1 or (shared_gate and not children):
        return None
    return _Parts(experts, router, next(iter(children), None), shared_gate)


def _recognize(block: nn.Module, parts: _Parts) -> _Mixture | None:
    mlp = block[parts.experts]
    count, width = mlp.down_proj.num_experts, mlp._experts.inner.inputs
    x, shared = noise(0, 2, _TRIAL_TOKENS, 1, width)
    logits, gate = noise(1, _TRIAL_TOKENS, 1, count), noise(2, _TRIAL_TOKENS, 1, 1)
    outputs, counts = noise(3, count, width), []

    def experts(given: Floats, indices: Any) -> Floats:
        counts.append(indices.shape[-1])
        return answering(x, x)(given)[..., None, :] * outputs[indices]

    answers = {parts.router: logits, parts.shared: shared, parts.shared_gate: gate}
    stand_ins = {name: answering(x, answer) for name, answer in answers.items() if name}
    result = run_trial(block, {**stand_ins, parts.experts: experts}, x)
    if len(counts) != 1 or (chosen := counts[0]) > MAX_CHOSEN:
        return None
    best = np.argsort(logits)[..., -chosen:]
    scores = np.exp(np.take_along_axis(logits, best, -1))
    routed = x * (outputs[best] * scores[..., None]).sum(-2)
    beside = shared / (1 + np.exp(-gate)) if parts.shared_gate else shared * bool(parts.shared)
    for renormalized, among in ((True, scores), (False, np.exp(logits))):
        if agree(result, routed / among.sum(-1, keepdims=True) + beside):
            return _Mixture(parts, chosen, renormalized)
    return None
