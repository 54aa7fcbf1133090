"""Choose the model for a name that is not the name of a table."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from launcher.memory.pooling_spec import Task
from launcher.planning.plan import ModelEntry

# What clients send to a server of one model, which takes any name. Adding a model keeps them.
DEFAULT_ALIASES = ("claude-*", "gpt-*", "local", "default", "default_model")


def default_for(entries: Sequence[ModelEntry], task: Task) -> ModelEntry:
    """Return the default model, unless it has another task and some model has this one.

    A model that was left out has no known task, and still fails the requests that are meant for it.
    """
    default = next((entry for entry in entries if entry.default), entries[0])
    if not default.plan.model:
        return default
    sized = (entry for entry in (default, *entries) if entry.plan.model)
    return next((entry for entry in sized if entry.plan.fit.model_spec.task == task), default)


def match_alias(
    name: str, entries: Sequence[ModelEntry], task: Task = "generate"
) -> ModelEntry | None:
    """Return the model that `name` stands for, or None.

    The user's aliases come first, and of those that match, the one with the most plain characters.
    Next is a model's own id or folder, and last the default for `task`, for `DEFAULT_ALIASES`.
    """
    matches = [
        (_specificity(pattern), entry)
        for entry in entries
        for pattern in entry.aliases
        if fnmatchcase(name, pattern)
    ]
    if matches:
        return max(matches, key=lambda match: match[0])[1]
    for entry in sorted(entries, key=lambda entry: not entry.default):
        if name == entry.plan.settings.model.name:
            return entry
    if any(fnmatchcase(name, pattern) for pattern in DEFAULT_ALIASES):
        return default_for(entries, task)
    return None


def _specificity(pattern: str) -> tuple[int, int]:
    num_wildcards = pattern.count("*") + pattern.count("?")
    return len(pattern) - num_wildcards, -num_wildcards
