"""Mistral's formats: a JSON list in older models, and markers in newer ones.

[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
"""

from collections.abc import Sequence
from hashlib import sha256

import regex

from launcher.text.conversation import Call, Tool
from launcher.text.grammar.builder import GrammarBuilder
from launcher.text.parsing.reader import SPACE, Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.envelope import EnvelopeFormat
from launcher.text.tools.format import NAME, ToolFormat, json_arguments_rule, read_json_arguments

_ID = "[a-zA-Z0-9]{9}"  # the templates refuse any other


class Mistral(ToolFormat):
    """The newer format, with markers between a call's name, id and arguments."""

    call_open = "[TOOL_CALLS]"
    separator = ""
    inner_markers = ("[CALL_ID]", "[ARGS]")

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (MistralList(),)

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        id_pattern = rf"(?:\[CALL_ID\](?:({_ID})|[\w-]{{0,64}}))?"
        head = yield from reader.expect(
            rf"{SPACE}{NAME}{SPACE}{id_pattern}(?:\[ARGS\]|(?P<brace>\{{))"
        )
        if head["brace"]:  # the model has left [ARGS] out
            reader.at = head.start("brace")
        calls.begin(head[1], head[2] or "")
        yield from read_json_arguments(reader, calls)

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        head = rf"/{escape(tool.name)}(?:\[CALL_ID\]{_ID})?\[ARGS\]/"
        return f"{head} {json_arguments_rule(builder, tool)}"

    def history_id(self, call: Call, number: int) -> str:
        """Return the nine characters that the templates demand: the model's id, or else a hash."""
        model_id = regex.fullmatch(f"(?:call_[0-9a-f]{{24}}_)?({_ID})", call.id)
        return (
            model_id[1] if model_id else sha256(ascii(call.id or number).encode()).hexdigest()[:9]
        )


class MistralList(EnvelopeFormat):
    """The older format, with a JSON list of calls."""

    section_open = "[TOOL_CALLS]\n["
    section_close = "]"
    call_open = "{"
    separator = ", "
    other_keys_rule = f'/, "id": "{_ID}"/?'
    history_id = Mistral.history_id

    @property
    def slips(self) -> Sequence[ToolFormat]:
        return (Mistral(),)
