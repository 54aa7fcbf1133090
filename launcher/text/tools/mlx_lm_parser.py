"""Any other format that mlx-lm has a parser for. Its calls come whole, and it has no grammar."""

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
    def __init__(self, tokenizer: Any) -> None:
        self.call_open, self.call_close = tokenizer.tool_call_start, tokenizer.tool_call_end
        self._parse = tokenizer.tool_parser

    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        pieces: list[str] = []
        ending = "|".join(filter(None, [escape(self.call_close), END]))
        reader.at = (yield from reader.through(ending, pieces.append)).start()
        try:
            parsed = self._parse("".join(pieces), _as_tools(calls.tools))
            parsed = parsed if isinstance(parsed, list) else [parsed]
            *others, last = [(str(call["name"]), _as_text(call)) for call in parsed]
        except Exception:  # each parser fails in its own way
            raise Malformed from None
        for name, arguments in [*others, last][: calls.room]:
            if calls.is_open:
                calls.end()
            calls.begin(name)
            calls.write_whole(arguments)

    def call_rule(self, rules: GrammarBuilder, tool: Tool) -> str:
        raise TypeError("Calls that need a grammar are written in the generic format.")


def _as_text(call: Mapping[str, Any]) -> str:
    arguments = call.get("arguments", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_tools(tools: Mapping[str, Signature]) -> list[dict[str, Any]]:
    def parameters(signature: Signature) -> dict[str, Any]:
        kinds = {key: signature.member(key).types - {"null"} for key in signature.keys}
        return {"properties": {k: {"type": min(t)} for k, t in kinds.items() if len(t) == 1}}

    return [
        {"type": "function", "function": {"name": name, "parameters": parameters(signature)}}
        for name, signature in tools.items()
    ]
