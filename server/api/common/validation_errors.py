"""Turning pydantic's validation errors into one message, in terms of the body's JSON."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from server.api.common.errors import ApiError, invalid

# pydantic's errors for a value of the wrong JSON type, and the type that each wanted.
_WANTED_TYPES = {
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}
# Between the keys of an error's path, pydantic puts a label for each branch of a union.
_BRANCH_LABEL = re.compile(
    r"(?:constrained-)?(?:str|int|float|bool)|[A-Z]\w*|.*[\[\]].*", re.DOTALL
)


def explain(error: ValidationError, prefix: tuple[str | int, ...] = ()) -> ApiError:
    """Return an error that names the real cause among pydantic's errors.

    A union reports an error for each branch, and most are irrelevant. The branch that the client
    meant is the one that got furthest. If no branch accepts the value's type, all types are named.
    """
    faults = error.errors(include_input=False, include_url=False, include_context=False)
    faults = [fault for fault in faults if not _is_about_packing(fault)]
    cause = max(faults, key=_progress)
    path = _path(cause)
    message = cause["msg"]
    if cause["type"] in _WANTED_TYPES:
        siblings = [fault for fault in faults if _path(fault) == path]
        message = "Input should be " + " or ".join(dict.fromkeys(map(_wanted, siblings)))
    names = [str(key)[:40] for key in (*prefix, *path)]
    return invalid(f"{'.'.join(names) or 'The body'}: {message}.", names[0] if names else None)


def _is_about_packing(fault: ErrorDetails) -> bool:
    """Whether the fault is of the branch for packed token ids, which no client writes."""
    return "PackedIds" in fault["loc"]


def _path(fault: ErrorDetails) -> list[str | int]:
    return [key for key in fault["loc"] if not _BRANCH_LABEL.fullmatch(str(key))]


def _progress(fault: ErrorDetails) -> tuple[int, list[int], bool, bool]:
    """Return a sort key for how far validation got before this error."""
    path = _path(fault)
    indexes = [key for key in path if isinstance(key, int)]
    return len(path), indexes, fault["type"] not in _WANTED_TYPES, fault["type"] != "literal_error"


def _wanted(fault: ErrorDetails) -> str:
    return _WANTED_TYPES[fault["type"]]
