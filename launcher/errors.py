"""Failures that reach the user as a message and an exit status, never as a traceback."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class LaunchError(Exception):
    """The base of all errors that are shown to the user as a message."""

    exit_status = 1


class DoesNotFit(LaunchError):
    """The model and one request need more memory than there is."""

    exit_status = 3


class FolderChanged(LaunchError):
    """A model's files have changed since the plan was made, so retrying cannot help."""


class RankLost(LaunchError):
    """Another rank of the cluster was lost. This rank waits for it to come back."""


@dataclass(frozen=True)
class Problem:
    """One fault in a file, a variable or a flag."""

    where: str
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, self.key, self.message) if part)


class SettingsError(LaunchError):
    """The settings are invalid. `problems` lists every fault that was found."""

    exit_status = 2

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `choices`, or "" if none is close."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
