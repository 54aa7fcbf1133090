"""OpenAI's custom tools, whose input is raw text.

Open models are trained to call functions, so one is shown as a function of a single string.
"""

import json
import re

from launcher.text.conversation import Call, Tool
from server.api.common.bodies import OpenObject
from server.api.common.encoding import GrowingJson
from server.http.request_memory import Reservation

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_OPENING_CHARACTERS = 64
_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
# The text of a JSON string, up to its end or to an escape whose rest is still to come.
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]++|\\["\\/bfnrt]|(?!{_HIGH_SURROGATE})\\u[0-9a-fA-F]{{4}}'
    rf"|{_HIGH_SURROGATE}(?:\\u[0-9a-fA-F]{{4}}|(?=[^\\]|\\[^u])))*+"
)


class InputFormat(OpenObject):
    """The grammar of a custom tool's input. Chat completions nest it once more."""

    syntax: str = ""
    definition: str = ""
    grammar: "InputFormat | None" = None


def custom_tool(name: str, description: str, input_format: InputFormat | None) -> Tool:
    """Return a custom tool as a function of one string, `input`. Its grammar is only described."""
    about = "The tool's whole input, as raw text."
    grammar = input_format and (input_format.grammar or input_format)
    if grammar and grammar.definition:
        about += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": about}},
        "required": ["input"],
    }
    return Tool(name, description, parameters)


def custom_call(call_id: str, name: str, text: str) -> Call:
    """Return a custom tool's call in a history as a call of that function."""
    return Call(call_id, name, json.dumps({"input": text}, ensure_ascii=False))


class RawInput:
    """Turns the pieces of a call's JSON arguments back into the raw text."""

    def __init__(self, reservation: Reservation) -> None:
        self._unread = ""
        self._in_input = False
        # The whole arguments, if they do not begin with `input`.
        self._other_arguments = GrowingJson(reservation)

    def add(self, piece: str) -> str:
        """Return the raw text that this piece completes."""
        self._unread += piece
        if not self._in_input and not self._other_arguments.size:
            opening = _OPENING.match(self._unread)
            if not opening and len(self._unread) < _OPENING_CHARACTERS:
                return ""
            self._in_input = bool(opening)
            self._unread = self._unread[opening.end() if opening else 0 :]
        if not self._in_input:
            self._other_arguments.add(self._unread)
            self._unread = ""
            return ""
        match = _WHOLE_CHARACTERS.match(self._unread)
        assert match  # it matches the empty text too
        self._unread = self._unread[match.end() :]
        return str(json.loads(f'"{match[0]}"', strict=False))

    def finish(self, complete: bool) -> str:
        """Return the rest of the raw text. A model may have given its one argument another name."""
        text = self._other_arguments.read().decode() + self._unread
        self._other_arguments.close()
        if self._in_input or not complete:
            return ""
        try:
            arguments = json.loads(text, strict=False)
        except (ValueError, RecursionError):
            return text
        values = [arguments["input"]] if "input" in arguments else list(arguments.values())
        if len(values) == 1 and isinstance(values[0], str):
            return values[0]
        return json.dumps(values[0], ensure_ascii=False) if "input" in arguments else text
