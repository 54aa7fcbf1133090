"""Detect misspelled environment variables of safety settings.

Other unknown variables only get a warning. Ignoring one of these would leave the server
unprotected, so they are errors.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from launcher.errors import Problem
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS, Declaration

_SAFETY_KEYS = (
    *BUDGET_KEYS,
    "memory.host_reserve",
    "model.trust_remote_code",
    "prompt_cache.disk",
    "prompt_cache.dir",
    "server.host",
    "server.api_key",
    "server.allow_unauthenticated",
    "server.cors_origins",
    "server.allowed_hosts",
    "cluster.key",
)
_PREFIX = re.compile(r"(MLX_)?LAUNCH(ER)?_", re.IGNORECASE)
_SECRET_WORD = "(key|token|secret|password)"
_SECRET_SYNONYMS = {
    "server.api_key": re.compile(rf"(server)?(api|auth)?{_SECRET_WORD}s?(file)?"),
    "cluster.key": re.compile(rf"cluster(api|auth)?{_SECRET_WORD}s?(file)?"),
}
_SIMILARITY = 0.85  # allows a typo or two, but not another program's LAUNCH_DARKLY_API_KEY


def near_misses(environ: Mapping[str, str]) -> Iterator[Problem]:
    """Yield a problem for each variable that misspells a safety setting's variable."""
    known = {declaration.variable for declaration in DECLARATIONS.values()}
    for name in sorted(environ.keys() - known):
        if name.endswith("_SERVICE_HOST"):  # Kubernetes sets this for a Service named "launch"
            continue
        prefix = _PREFIX.match(name)
        intended = _intended_setting(name[prefix.end() :]) if prefix else None
        if (
            intended
            and intended.key in _SAFETY_KEYS
            and environ.get(intended.variable) != environ[name]
        ):
            message = f"it is not a setting. Rename it to {intended.variable}, or unset it."
            yield Problem(name, "", message)


def _intended_setting(name: str) -> Declaration | None:
    """Return the setting whose key or flag is nearest to `name`, if one is near."""
    letters = _letters(name)
    for key, synonyms in _SECRET_SYNONYMS.items():
        if synonyms.fullmatch(letters):
            return DECLARATIONS[key]
    spellings = {
        _letters(spelling): declaration
        for key, declaration in DECLARATIONS.items()
        for spelling in (key, declaration.flag, key.partition(".")[0] + declaration.flag)
    }
    spellings["budgetgib"] = DECLARATIONS["memory.budget_gib"]
    nearest = get_close_matches(letters, spellings, n=1, cutoff=_SIMILARITY)
    return spellings[nearest[0]] if nearest else None


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())
