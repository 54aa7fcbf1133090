"""Reword the planner's messages for `launch check`, which takes profile keys and no flags."""

import json
import re

from launcher.planning.advice import CONTEXT
from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS
from launcher.settings.layers import Layer

_NUMBER = r"\d+(?:\.\d+)?"
_FLAG_AND_VALUE = re.compile(
    rf"(?<!\S)(?P<flag>--[a-z][a-z-]*)(?: (?P<value>{_NUMBER}(?:[KMG]iB)?|none|auto|b?float\d+)\b)?"
)


def _spellings() -> dict[str, str]:
    """Return the key for each flag. That of a switch comes with its value."""
    spellings = {CONTEXT: "requires.context"}
    for key, declaration in DECLARATIONS.items():
        for flags in declaration.flags:
            on_flag, _, off_flag = flags.partition("/")
            if off_flag:
                spellings |= {on_flag: f"{key} = true", off_flag: f"{key} = false"}
            else:
                spellings[on_flag] = key
    return spellings


_SPELLINGS = _spellings()


def as_profile_keys(message: str, layer: Layer) -> str:
    """Replace each flag in a message with the line to write in the profile that has `layer`."""
    message = re.sub(r"the default of --[a-z-]+", "the default", message)
    return "\n".join(_reword_line(line, layer) for line in message.split("\n"))


def _reword_line(line: str, layer: Layer) -> str:
    is_suggestion = line.startswith("  --")  # as `advise` lists them
    if is_suggestion:
        line = re.sub(r"(?<=\S) --", " and --", line)
    line = _FLAG_AND_VALUE.sub(_as_assignment, line)
    for key, rival in (BUDGET_KEYS, BUDGET_KEYS[::-1]):  # a file may have only one of the two
        if is_suggestion and f"{key} = " in line and rival in layer:
            line += f", in place of {rival}"
    return line


def _as_assignment(match: re.Match[str]) -> str:
    key = _SPELLINGS.get(match["flag"])
    value = match["value"]
    if key is None:
        return match[0]
    if value is None:
        return key
    return f"{key} = {value if re.fullmatch(_NUMBER, value) else json.dumps(value)}"
