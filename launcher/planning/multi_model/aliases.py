"""Choose the model for a name that is not the name of a table."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from launcher.planning.plan import ModelEntry

# What clients send to a server of one model, which takes any name. Adding a model keeps them.
DEFAULT_ALIASES = ("claude-*", "gpt-*", "local", "default", "default_model")


def match_alias(name: str, entries: Sequence[ModelEntry]) -> ModelEntry | None:
    """Return the model that `name` stands for, or None.

    The user's aliases come first, and of those that match, the one with the most plain characters.
    Next is a model's own id or folder, and last the default model, for `DEFAULT_ALIASES`.
    """
    matches = [
        (_specificity(pattern), entry)
        for entry in entries
        for pattern in entry.aliases
        if fnmatchcase(name, pattern)
    ]
    if matches:
        return max(matches, key=lambda match: match[0])[1]
    default_first = sorted(entries, key=lambda entry: not entry.default)
    for entry in default_first:
        if name == entry.plan.settings.model.name:
            return entry
    if any(fnmatchcase(name, pattern) for pattern in DEFAULT_ALIASES):
        return default_first[0]
    return None


def _specificity(pattern: str) -> tuple[int, int]:
    num_wildcards = pattern.count("*") + pattern.count("?")
    return len(pattern) - num_wildcards, -num_wildcards
