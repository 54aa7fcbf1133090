"""Decide whether a model drafts with its head.

A head that `model.draft` names is used or refused. One inside the checkpoint is an offer: where it
cannot be used, the model runs without it, and the plan says why.
"""

from collections.abc import Callable

from launcher.memory.model_spec import DraftHeadSpec, ModelSpec
from launcher.planning.cpu_kernels import may_widen
from launcher.planning.derive import refuse
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.planning.optional_parts import why_too_large
from launcher.settings.merge import ResolvedSettings

_DEFAULT_DEPTH = 5  # a limit: the engine finds the depth that is fastest
_NO_CLUSTERS = "a cluster cannot run one, since the head needs both ends of the model on one node"


def choose_head(
    resolved: ResolvedSettings,
    model_spec: ModelSpec,
    estimate_for: Callable[[ModelSpec], MemoryEstimate],
) -> tuple[ResolvedSettings, ModelSpec, list[str]]:
    """Return the settings, the spec with its head if that is used, and any warning."""
    head = model_spec.available_head
    if not head:
        return resolved, model_spec, []
    with_head = model_spec.with_head()
    estimate = estimate_for(with_head)
    problem = _problem(head, estimate)
    if head.name and problem:
        message = f"{head.name} is a {head.kind} head, but {problem}. Leave it out."
        raise refuse(resolved, "model.draft", message)
    if head.name:
        return _with_depth(resolved, head), with_head, []

    warnings = []
    if not resolved["model.mtp"].value:
        reason = "model.mtp is off"
    elif resolved["model.draft"].value:
        reason = "model.draft takes its place"
    elif obstacle := problem or why_too_large(
        resolved, "model.mtp", estimate, estimate_for(model_spec)
    ):
        reason = obstacle
        warnings.append(f"The model's draft head, which would speed up decoding, is off: {reason}.")
    else:
        return _with_depth(resolved, head), with_head, []
    return resolved.derive("model.mtp", False, reason), model_spec.without_head(reason), warnings


def _problem(head: DraftHeadSpec, estimate: MemoryEstimate) -> str | None:
    """Return why the head cannot run at any budget, or None."""
    if estimate.settings.cluster.nodes:
        return _NO_CLUSTERS
    is_narrow = estimate.model_spec.dtype != "float32"
    if is_narrow and head.float_experts and may_widen(estimate.hardware, estimate.settings):
        return "its unquantized experts run only with --dtype float32 here"
    return head.problem


def _with_depth(resolved: ResolvedSettings, head: DraftHeadSpec) -> ResolvedSettings:
    """Suit the most draft tokens in a step to the head."""
    key = "model.draft_tokens"
    limits = {"the head's block, less one": head.block_size - 1} if head.block_size else {}
    if resolved.set_by_user(key):
        limits = {"": resolved[key].value, **limits}
    elif not head.block_size:
        limits["the default with a draft head"] = _DEFAULT_DEPTH
    reason = min(limits, key=limits.__getitem__)
    return resolved.derive(key, limits[reason], reason)
