"""What a tool format is: the markup around calls, a parser and a grammar."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from launcher.text.conversation import ANY_OBJECT, Call, Schema, Tool
from launcher.text.grammar.builder import GrammarBuilder, markup
from launcher.text.parsing.reader import END, SPACE, Parse, Reader, escape, loose
from launcher.text.tools.calls import Calls
from launcher.text.tools.values import Values

NAME = r"([^\s<>\[\]{}\"`]{1,256})"
BARE_NAME = r"([^\s<>\[\]{}()\"`,]{1,256})"  # one that a parenthesis may follow
NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class ToolFormat(ABC):
    """Calls are written as `section_open`, each call within its own pair, and `section_close`."""

    section_open = section_close = ""
    call_open = call_close = ""
    separator = "\n"
    inner_markers: tuple[str, ...] = ()
    stop_markers: tuple[str, ...] = ()  # tokens that end a turn of calls
    required_markers: tuple[str, ...] = ()  # what a call must show, where `opening` says too little
    place: Literal["text", "start", "header"] = "text"  # where in a turn a call may begin
    parallel = True
    section_per_call = False  # each call has a section of its own
    bare_open = ""  # begins a call whose `section_open` the model has left out
    # Patterns for the section's markers, where models also misspell them.
    section_open_pattern = section_close_pattern = ""

    @abstractmethod
    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        """Begin a call and write its arguments, from the text between its pair of markers."""

    @abstractmethod
    def call_rule(self, rules: GrammarBuilder, tool: Tool) -> str:
        """The grammar of that text."""

    def history_id(self, call: Call, number: int) -> str:
        """The id that the template wants for a conversation's call of this number."""
        return call.id or f"call_{number}"

    @property
    def slips(self) -> Sequence["ToolFormat"]:
        """List the other formats in which this family's models sometimes write a call."""
        return ()

    @property
    def markers(self) -> tuple[str, ...]:
        pairs = (self.section_open, self.section_close, self.call_open, self.call_close)
        return (*pairs, *self.inner_markers)

    @property
    def opening(self) -> str:
        """The pattern that makes text a candidate for calls."""
        if self.bare_open:
            section_open = self.section_open_pattern or loose(self.section_open)
            return f"(?:{section_open}{SPACE})?{escape(self.bare_open)}"
        return loose(f"{self.section_open}\n{self.call_open}")

    @property
    def section_closing(self) -> str:
        """The pattern for the marker that ends a run of calls."""
        return self.section_close_pattern or loose(self.section_close)

    @property
    def opening_rule(self) -> str:
        return markup(self.section_open + self.call_open)

    @property
    def closing_rule(self) -> str:
        return markup(self.call_close)

    def read(self, reader: Reader, calls: Calls) -> Parse[bool]:
        """Read from after `opening` through the run's last call. Return whether it was closed."""
        while True:
            yield from self.read_call(reader, calls)
            yield from self._close(reader, self.call_close)
            calls.end()
            calls.resume_at = reader.at
            if calls.is_full:
                return False
            if not (yield from self.read_separator(reader)):
                return (yield from self._close_section(reader))

    def read_separator(self, reader: Reader) -> Parse[bool]:
        """Read up to the next call of the same run. Return False if none follows."""
        return bool((yield from reader.accept(f"{SPACE}[,;]?{SPACE}{loose(self.call_open)}")))

    def rule(self, rules: GrammarBuilder, tools: Sequence[Tool], several: bool) -> str:
        """The grammar of what `read` reads."""
        choices = " | ".join(self.call_rule(rules, tool) for tool in tools)
        section_open = self.section_open if self.section_per_call else ""
        section_close = markup(self.section_close)
        closing = f"{self.closing_rule} {section_close if self.section_per_call else ''}"
        call = rules.add(f"({choices}) {closing}")
        more = f"({markup(self.separator + section_open + self.call_open)} {call})*"
        run = f"{call} {more}" if several and self.parallel else call
        return run if self.section_per_call else f"{run} {section_close}"

    def _close_section(self, reader: Reader) -> Parse[bool]:
        if not self.section_close:
            return False
        return bool((yield from reader.accept(SPACE + self.section_closing)))

    def _close(self, reader: Reader, marker: str) -> Parse[None]:
        """A model that ends its turn may leave the last markers out."""
        for line in filter(None, marker.split("\n")):
            if not (yield from reader.peek(SPACE + END)):
                yield from reader.expect(SPACE + loose(line))


def read_json_arguments(reader: Reader, calls: Calls) -> Parse[None]:
    yield from reader.expect(SPACE + r"\{")
    yield from Values(reader, calls.write).members()


def json_arguments_rule(rules: GrammarBuilder, tool: Tool) -> str:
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
