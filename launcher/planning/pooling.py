"""Derive the settings of a model that embeds or reranks, which has no cache and decodes nothing."""

from launcher.memory.model_spec import ModelSpec
from launcher.planning.derive import refuse
from launcher.settings.merge import ResolvedSettings

_SHORT_TEXT_TOKENS = 16  # by default a step has room for its fill of texts this short,
_MAX_TEXTS = 256  # up to this many
_UNUSED = {  # the value that turns each off
    "prompt_cache.enabled": False,
    "prompt_cache.disk": 0,
    "kv.budget": None,
    "model.lookup_tokens": 0,
}
_SAME_AS = {"batch.max_prefill": "batch.parallel", "batch.mixed_prefill_step": "batch.prefill_step"}


def for_model(resolved: ResolvedSettings, model_spec: ModelSpec) -> ResolvedSettings:
    """Record the model's task. If it pools, turn off or refuse what only generation uses."""
    resolved = resolved.derive("model.task", model_spec.task, "by the model's files")
    if not model_spec.pooling:
        return resolved
    reason = f"the model's task is {model_spec.task}"
    for key in ("model.draft", "model.adapter"):
        if resolved[key].value:
            raise refuse(resolved, key, f"{reason}, and this is for generating. Leave it out.")
    for key, value in _UNUSED.items():
        if resolved[key].value is not None:
            resolved = resolved.derive(key, value, reason)
    if resolved["server.grammar_memory"].value is None:
        resolved = resolved.derive("server.grammar_memory", 0, reason)
    if not resolved.set_by_user("batch.parallel"):
        num_texts = resolved["batch.prefill_step"].value // _SHORT_TEXT_TOKENS
        num_texts = max(min(num_texts, _MAX_TEXTS), 1)
        resolved = resolved.derive("batch.parallel", num_texts, "the short texts that fill a step")
    for key, bound in _SAME_AS.items():  # a step only prefills
        resolved = resolved.derive(key, resolved[bound].value, reason)
    return resolved
