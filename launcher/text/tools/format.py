"""What a tool format is: the markup around calls, a parser and a grammar."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from launcher.text.conversation import ANY_OBJECT, Call, Schema, Tool
from launcher.text.reader import END, SPACE, Parse, Reader, loose
from launcher.text.rules import Rules, markup
from launcher.text.tools.calls import Calls
from launcher.text.tools.values import Values

NAME = r"([^\s<>\[\]{}\"`]{1,256})"
NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class ToolFormat(ABC):
    """Calls are written as `section_open`, each call within its own pair, and `section_close`."""

    section_open = section_close = ""
    call_open = call_close = ""
    separator = "\n"
    inner_markers: tuple[str, ...] = ()
    stop_markers: tuple[str, ...] = ()  # tokens that end a turn of calls
    telltales: tuple[str, ...] = ()  # what a call must show, where `opening` says too little
    place: Literal["text", "start", "header"] = "text"  # where in a turn a call may begin
    parallel = True

    @abstractmethod
    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        """Begin a call and write its arguments, from the text between its pair of markers."""

    @abstractmethod
    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """The grammar of that text."""

    def history_id(self, call: Call, number: int) -> str:
        """The id that the template wants for a conversation's call of this number."""
        return call.id or f"call_{number}"

    @property
    def markers(self) -> tuple[str, ...]:
        pairs = (self.section_open, self.section_close, self.call_open, self.call_close)
        return (*pairs, *self.inner_markers)

    @property
    def opening(self) -> str:
        """The pattern that makes text a candidate for calls."""
        return loose(f"{self.section_open}\n{self.call_open}")

    @property
    def opening_rule(self) -> str:
        return markup(self.section_open + self.call_open)

    @property
    def closing_rule(self) -> str:
        return markup(self.call_close)

    def read(self, reader: Reader, calls: Calls) -> Parse[None]:
        """Read from after `opening` through the last call of the run."""
        while True:
            yield from self.read_call(reader, calls)
            yield from self._close(reader, self.call_close)
            calls.end()
            calls.resume_at = reader.at
            following = f"{SPACE}[,;]?{SPACE}{loose(self.call_open)}"
            if calls.is_full or not (yield from reader.accept(following)):
                break
        if not calls.is_full:
            yield from self._close(reader, self.section_close)

    def rule(self, rules: Rules, tools: Sequence[Tool], several: bool) -> str:
        """The grammar of what `read` reads."""
        choices = " | ".join(self.call_rule(rules, tool) for tool in tools)
        call = rules.add(f"({choices}) {self.closing_rule}")
        more = f"({markup(self.separator + self.call_open)} {call})*"
        return f"{call} {more if several and self.parallel else ''} {markup(self.section_close)}"

    def _close(self, reader: Reader, marker: str) -> Parse[None]:
        """A model that ends its turn may leave the last markers out."""
        for line in filter(None, marker.split("\n")):
            if not (yield from reader.peek(SPACE + END)):
                yield from reader.expect(SPACE + loose(line))


def read_json_arguments(reader: Reader, calls: Calls) -> Parse[None]:
    yield from reader.expect(SPACE + r"\{")
    yield from Values(reader, calls.write).members()


def json_arguments_rule(rules: Rules, tool: Tool) -> str:
    schema = {**(tool.parameters or NO_PARAMETERS), **ANY_OBJECT}
    closed = {"additionalProperties": False} if lists_its_keys(schema) else {}
    return rules.json(schema | closed, tool.strict)


def lists_its_keys(schema: Schema) -> bool:
    """Whether a schema is a plain list of arguments. A model is then offered no others."""
    named, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties", *NOTES}
        and not schema.get("additionalProperties")
        and isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in named for key in required)
    )
