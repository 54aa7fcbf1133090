"""The fallback for a tool format that only mlx-lm can parse."""

import json
from collections.abc import Mapping
from typing import Any

from launcher.text.conversation import Tool
from launcher.text.grammar.builder import GrammarBuilder
from launcher.text.parsing.reader import END, Malformed, Parse, Reader, escape
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import ToolFormat
from launcher.text.tools.signatures import Signature


class MlxLmToolParser(ToolFormat):
    """Wraps mlx-lm's tool parser. Arguments do not stream, and there is no grammar."""

    def __init__(self, tokenizer: Any) -> None:
        self.call_open = tokenizer.tool_call_start
        self.call_close = tokenizer.tool_call_end
        self._parse = tokenizer.tool_parser

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        pieces: list[str] = []
        ending = "|".join(filter(None, [escape(self.call_close), END]))
        closing = yield from reader.through(ending, pieces.append)
        reader.at = closing.start()
        try:
            parsed = self._parse("".join(pieces), _as_tools(calls.tools))
            parsed = parsed if isinstance(parsed, list) else [parsed]
            *earlier, last = [(str(call["name"]), _as_text(call)) for call in parsed]
        except Exception:  # each parser fails in its own way; finding no call is a failure too
            raise Malformed from None
        for name, arguments in [*earlier, last][: calls.num_calls_left]:
            if calls.is_open:
                calls.end()
            calls.begin(name)
            calls.write_arguments(arguments)

    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        raise TypeError("Calls that need a grammar are written in the generic format.")


def _as_text(call: Mapping[str, Any]) -> str:
    """Return the arguments of a call from mlx-lm's parser as JSON text."""
    arguments = call.get("arguments", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_tools(tools: Mapping[str, Signature]) -> list[dict[str, Any]]:
    """Return the tools in the form that mlx-lm's parsers take, to convert arguments' types."""

    def parameters(signature: Signature) -> dict[str, Any]:
        kinds = {key: signature.member(key).types - {"null"} for key in signature.keys}
        properties = {key: {"type": min(types)} for key, types in kinds.items() if len(types) == 1}
        return {"properties": properties}

    return [
        {"type": "function", "function": {"name": name, "parameters": parameters(signature)}}
        for name, signature in tools.items()
    ]
