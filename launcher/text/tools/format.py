"""`ToolFormat`, the base class of tool-call formats, and helpers for JSON arguments."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from launcher.text.conversation import ANY_OBJECT, Call, Schema, Tool
from launcher.text.grammar.builder import GrammarBuilder, marker_rule
from launcher.text.parsing.reader import END, SPACE, Parse, Reader, escape, loose
from launcher.text.tools.calls import Calls
from launcher.text.tools.values import Values

NAME = r"([^\s<>\[\]{}\"`]{1,256})"  # captures a tool's name
BARE_NAME = r"([^\s<>\[\]{}()\"`,]{1,256})"  # likewise, where a parenthesis may follow
# Schema keywords that constrain nothing.
NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class ToolFormat(ABC):
    """How one model family writes tool calls: their markers, a streaming parser and a grammar.

    A run of calls is `section_open`, then each call between `call_open` and `call_close` with
    `separator` between calls, then `section_close`. Any of these markers may be empty. A line break
    in a marker is optional in the model's output.

    To add a format:

    1. Subclass `EnvelopeFormat` if a call is one JSON object with the name in it (see hermes.py),
       or `TaggedFormat` if each argument lies between tags (see minimax.py). Setting the markers
       is then enough. Otherwise subclass this class, and also write `read_call` and `call_rule`
       (see kimi.py).
    2. Add an instance to `registry.FORMATS`. No model is named there: a model gets the first format
       that parses a sample call as its own chat template renders it.
    3. Add a small template that writes the format to `FAMILIES` in tests/support/chat.py.
    """

    section_open = ""
    section_close = ""
    call_open = ""
    call_close = ""
    separator = "\n"
    inner_markers: tuple[str, ...] = ()  # other markers that occur inside a call
    stop_markers: tuple[str, ...] = ()  # tokens that end the completion after its calls
    # Text that a template must render for this format to be detected, where `opening` would also
    # match another format.
    required_markers: tuple[str, ...] = ()
    # Where a call may begin: anywhere in the text, only at its start, or in a message's header.
    place: Literal["text", "start", "header"] = "text"
    parallel = True  # a grammar may allow several calls in one turn
    section_per_call = False  # each call has a section of its own
    bare_open = ""  # begins a call whose `section_open` the model has left out
    # Regexes for the section's markers, if models sometimes misspell them.
    section_open_pattern = ""
    section_close_pattern = ""

    @abstractmethod
    def read_call(self, reader: Reader, calls: Calls) -> Parse[None]:
        """Parse one call, from after `call_open` up to `call_close`. Raise Malformed on failure.

        This is a generator: call the reader's methods with `yield from`. Pass the tool's name to
        `calls.begin`, then the arguments to `calls.write` as JSON without the outer braces. The
        caller reads `call_close` and ends the call.
        """

    @abstractmethod
    def call_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        """Return a Lark expression for one call of `tool`: the text that `read_call` reads.

        It is used when a call is forced or a tool is strict.
        """

    def history_id(self, call: Call, number: int) -> str:
        """Return the id to give the chat template for a conversation's call of this number.

        Override this if the template demands ids of a certain form.
        """
        return call.id or f"call_{number}"

    @property
    def slips(self) -> Sequence["ToolFormat"]:
        """The other formats in which this family's models sometimes write a call by mistake.

        The parser accepts these too, unless a grammar is in use or the call looks like an example.
        """
        return ()

    @property
    def markers(self) -> tuple[str, ...]:
        """All of the format's markers. Special tokens among them stay visible to the parser."""
        pairs = (self.section_open, self.section_close, self.call_open, self.call_close)
        return (*pairs, *self.inner_markers)

    @property
    def opening(self) -> str:
        """The regex that begins a run of calls, through the first `call_open`."""
        if self.bare_open:
            section_open = self.section_open_pattern or loose(self.section_open)
            return f"(?:{section_open}{SPACE})?{escape(self.bare_open)}"
        return loose(f"{self.section_open}\n{self.call_open}")

    @property
    def section_closing(self) -> str:
        """The regex for the marker that ends a run of calls."""
        return self.section_close_pattern or loose(self.section_close)

    @property
    def opening_rule(self) -> str:
        """The Lark expression that begins a forced run of calls, through the first `call_open`."""
        return marker_rule(self.section_open + self.call_open)

    @property
    def closing_rule(self) -> str:
        """The Lark expression that follows `call_rule`."""
        return marker_rule(self.call_close)

    def read(self, reader: Reader, calls: Calls) -> Parse[bool]:
        """Parse a run of calls from after `opening`. Return whether `section_close` ended it."""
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

    def rule(self, builder: GrammarBuilder, tools: Sequence[Tool], several: bool) -> str:
        """Return a Lark expression for what `read` reads. `several` allows parallel calls."""
        choices = " | ".join(self.call_rule(builder, tool) for tool in tools)
        section_open = self.section_open if self.section_per_call else ""
        section_close = marker_rule(self.section_close)
        closing = f"{self.closing_rule} {section_close if self.section_per_call else ''}"
        call = builder.add(f"({choices}) {closing}")
        more = f"({marker_rule(self.separator + section_open + self.call_open)} {call})*"
        run = f"{call} {more}" if several and self.parallel else call
        return run if self.section_per_call else f"{run} {section_close}"

    def _close_section(self, reader: Reader) -> Parse[bool]:
        if not self.section_close:
            return False
        return bool((yield from reader.accept(SPACE + self.section_closing)))

    def _close(self, reader: Reader, marker: str) -> Parse[None]:
        """Read a closing marker, or as much of it as the model wrote before it ended its turn."""
        for line in filter(None, marker.split("\n")):
            if not (yield from reader.peek(SPACE + END)):
                yield from reader.expect(SPACE + loose(line))


def read_json_arguments(reader: Reader, calls: Calls) -> Parse[None]:
    """Read a call's arguments as one JSON object, and stream them to `calls`."""
    yield from reader.expect(SPACE + r"\{")
    yield from Values(reader, calls.write).members()


def json_arguments_rule(builder: GrammarBuilder, tool: Tool) -> str:
    """Return the rule for a tool's arguments as one JSON object."""
    schema = {**(tool.parameters or NO_PARAMETERS), **ANY_OBJECT}
    closed = {"additionalProperties": False} if lists_its_keys(schema) else {}
    return builder.json(schema | closed, tool.strict)


def lists_its_keys(schema: Schema) -> bool:
    """Return whether a schema is a plain list of arguments, so a grammar allows no others."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties", *NOTES}
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )
