"""Decide whether the budget has room for a part that a model runs without, such as a draft head."""

from launcher.planning.memory_estimate import MemoryEstimate
from launcher.planning.shortfall import missing_bytes
from launcher.settings.merge import ResolvedSettings

# A part that nobody asked for must leave this many tokens of context, or else this share of them.
_AMPLE_CONTEXT = 65536  # room for a coding agent's instructions, tools and some files
_KEPT_SHARE = 0.75


def why_too_large(
    resolved: ResolvedSettings, key: str, with_part: MemoryEstimate, without: MemoryEstimate
) -> str | None:
    """Return why the budget is better spent without the part that the switch `key` turns on."""
    is_context_set = resolved.set_by_user("kv.max_context")
    required = with_part.context_limit if is_context_set else with_part.short_context
    if not with_part.holds(required) or missing_bytes(with_part, resolved, required) > 0:
        return "it does not fit the budget"
    if is_context_set or resolved.set_by_user(key):
        return None
    context = with_part.longest_context()
    full_context = without.longest_context()
    if context >= min(_AMPLE_CONTEXT, _KEPT_SHARE * full_context):
        return None
    return (
        f"it would cut the context from {full_context:,} to {context:,} tokens. "
        f"Add --{key.partition('.')[2]} to use it anyway"
    )
