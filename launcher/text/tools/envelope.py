"""Formats that write a call as one JSON object, which holds the name and the arguments."""

import json

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder, literal_rule
from launcher.text.parsing.reader import SPACE, Malformed, Parse, Reader
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import ToolFormat, json_arguments_rule, read_json_arguments
from launcher.text.tools.values import Values, quoted

_NAME_KEYS = ("name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class EnvelopeFormat(ToolFormat):
    """Base class for a call such as `{"name": "f", "arguments": {...}}`.

    `call_open` must end with the object's opening brace.
    """

    arguments_key = "arguments"
    other_keys_rule = ""  # a Lark expression for keys that follow the arguments
    unmarked = False  # no marker precedes a call, so an object may be ordinary JSON output

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        """Read the object's keys in any order. The arguments stream only if the name came first."""
        # Qwen2.5's template shows its sample call in double braces, and models copy that.
        if self.call_close:
            yield from reader.accept(r"\{")
        name = None
        arguments = None
        streamed = False
        while key := (yield from reader.accept(rf"""{SPACE},?{SPACE}["'](\w+)["']{SPACE}:""")):
            is_arguments = key[1] in _ARGUMENT_KEYS and not streamed
            if is_arguments and name is not None and (yield from reader.peek(SPACE + r"\{")):
                calls.begin(name)
                yield from read_json_arguments(reader, calls)
                streamed = True
                continue
            if self.unmarked and key[1] == "description":
                raise Malformed  # the model is showing a tool's declaration
            pieces: list[str] = []
            yield from Values(reader, pieces.append).value()
            value = "".join(pieces)
            if is_arguments:
                arguments = json.loads(value) if value.startswith('"') else value
            elif key[1] in _NAME_KEYS and name is None and value.startswith('"'):
                name = calls.resolve(json.loads(value))
        closed = yield from reader.accept(SPACE + r"\}")
        # Models often leave out the last brace or write one too many. Before a closing marker, both
        # are harmless.
        if not closed and not (streamed and self.call_close):
            raise Malformed
        if self.call_close:
            yield from reader.accept(SPACE + r"\}")
        if not streamed:
            if name is None or (arguments is None and self.unmarked):
                raise Malformed
            calls.begin(name)
            calls.write_arguments(arguments or "{}")

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        head = f'"name": {quoted(tool.name)}, "{self.arguments_key}": '
        return (
            f'{literal_rule(head)} {json_arguments_rule(builder, tool)} {self.other_keys_rule} "}}"'
        )


class UnmarkedJson(EnvelopeFormat):
    """A slip: the object of a call within the text, with no marker around it."""

    call_open = "{"
    unmarked = True

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        # Other JSON must not be held back while it is read.
        if not (yield from reader.peek(rf"""{SPACE}["'](?:name|type|function)["']""")):
            raise Malformed
        yield from super().read_call(reader, calls)
