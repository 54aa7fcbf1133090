"""The tool format for a model that has none. The prompt describes it, and a grammar enforces it."""

import json
from collections.abc import Mapping
from typing import Any

from launcher.text.tools.hermes import Hermes


class Generic(Hermes):
    parallel = False  # a model that never learnt to end a turn of calls would repeat one for ever


GENERIC = Generic()


def write_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Write a call of the history as text."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def write_result(content: str) -> str:
    """Write a tool result of the history as text."""
    return f"<tool_response>\n{content}\n</tool_response>"
