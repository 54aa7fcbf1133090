"""Formats that write a call as one JSON object, which holds the name and the arguments."""

import json

from launcher.text.conversation import Tool
from launcher.text.reader import SPACE, Malformed, Parse, Reader
from launcher.text.rules import Rules, exactly
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.values import Values, quoted

_ARGUMENT_KEYS = ("arguments", "parameters")


class EnvelopeFormat(ToolFormat):
    """`call_open` ends with the object's brace."""

    arguments_key = "arguments"
    other_keys_rule = ""

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        fields: dict[str, str] = {}
        streamed = False
        while key := (yield from reader.accept(rf"""{SPACE},?{SPACE}["'](\w+)["']{SPACE}:""")):
            is_arguments = key[1] in _ARGUMENT_KEYS and not streamed
            if is_arguments and "name" in fields and (yield from reader.peek(SPACE + r"\{")):
                calls.begin(_name(fields))
                yield from read_json_arguments(reader, calls)
                streamed = True
            else:
                pieces: list[str] = []
                yield from Values(reader, pieces.append).value()
                fields["arguments" if is_arguments else key[1]] = "".join(pieces)
        closed = yield from reader.accept(SPACE + r"\}")
        if not closed and not (streamed and self.call_close):  # a common slip, and a harmless one
            raise Malformed
        if not streamed:
            if "arguments" not in fields and self.place == "start":
                raise Malformed  # with no marker before it, this is an answer in JSON
            calls.begin(_name(fields))
            calls.write_whole(fields.get("arguments", {}))

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        head = f'"name": {quoted(tool.name)}, "{self.arguments_key}": '
        return f'{exactly(head)} {json_arguments_rule(rules, tool)} {self.other_keys_rule} "}}"'


def _name(fields: dict[str, str]) -> str:
    if not fields.get("name", "").startswith('"'):
        raise Malformed
    return str(json.loads(fields["name"]))
