"""What a client asks of a chat model, whichever protocol it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

Role = Literal["system", "user", "assistant", "tool"]
Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # a JSON object as text; in a history it may be anything


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""  # of a tool's result: the call that it answers
    name: str = ""
    reminder: bool = False  # of a user's message: it accompanies tool results, and begins no turn


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False  # its arguments must fit `parameters`
    deferred: bool = False  # the history shows its definition, so the list of tools does not


@dataclass(frozen=True)
class NamedTool:
    """The choice that makes the model call this tool, once."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True)
class Conversation:
    """Messages may come in any order of roles; the codec fits them to the model's template."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    output_schema: Schema | None = None  # the answer's text is JSON that fits it
    thinking: bool | None = None  # None leaves it to the model
    effort: str | None = None  # of reasoning; "none" turns thinking off
    continue_last: bool = False  # the answer carries on from the last message, the assistant's
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Return a call's arguments as the object that templates expect, even if it was cut off."""
    try:
        value = from_json(arguments or "{}", allow_inf_nan=False, cache_strings=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": arguments}
