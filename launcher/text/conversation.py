"""A chat request in a form that does not depend on the HTTP protocol that it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

Role = Literal["system", "user", "assistant", "tool"]
Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}


@dataclass(frozen=True)
class Call:
    """One tool call that the assistant made."""

    id: str
    name: str
    arguments: str  # a JSON object as text; a client's history may hold any text here


@dataclass(frozen=True)
class Message:
    """One message of a conversation. Its content is text, with a mark for each MessageImage."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""  # in a tool result: the id of the call that it answers
    name: str = ""
    # True if an agent added this message beside tool results, so that it does not begin a new user
    # turn.
    reminder: bool = False


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False  # a grammar must enforce `parameters`
    deferred: bool = False  # defined inside the history, so left out of the prompt's tool list


@dataclass(frozen=True)
class NamedTool:
    """The `tool_choice` that forces the model to call this tool, once."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True)
class Conversation:
    """The messages, tools and output options of a chat request.

    Roles may come in any order. `templates.history` rearranges the messages into what the model's
    chat template accepts.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    output_schema: Schema | None = None  # the completion must be JSON that fits this schema
    thinking: bool | None = None  # None leaves it to the model
    effort: str | None = None  # reasoning effort; "none" turns thinking off
    continue_last: bool = False  # the completion continues the last message, the assistant's
    variables: Mapping[str, Any] = field(default_factory=dict)  # chat_template_kwargs


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Parse a call's arguments into the dict that chat templates expect.

    Text that is not a JSON object, such as a truncated call, is kept under `invalid_json`.
    """
    try:
        value = from_json(arguments or "{}", allow_inf_nan=False, cache_strings=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": arguments}
