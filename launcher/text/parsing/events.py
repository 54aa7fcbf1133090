"""The events that a completion is parsed into, in the order in which the model writes them.

A tool call is `CallBegun`, any number of `Arguments` and `CallEnded`, with no other event among
them. `End` comes last, once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from launcher.text.conversation import Call, Message

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of the visible text."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The next piece of the reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    """The start of a tool call. `index` counts the calls that this completion has begun."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next piece of the open call's JSON object."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """The end of a tool call. One that is not `complete` was cut off or malformed.

    An incomplete call must not be delivered as a call. Its pieces never add up to valid JSON, so a
    client that has already seen them cannot run it.
    """

    complete: bool = True


@dataclass(frozen=True, slots=True)
class End:
    """The end of the completion, with its finish reason."""

    reason: Finish
    stop: str | None = None  # the client's stop string that ended the completion


Event = Text | Reasoning | CallBegun | Arguments | CallEnded | End


def gather(events: Iterable[Event]) -> Message:
    """Assemble events into an assistant message. Incomplete calls are left out."""
    content = []
    reasoning = []
    arguments = []
    calls = []
    for event in events:
        match event:
            case Text(text):
                content.append(text)
            case Reasoning(text):
                reasoning.append(text)
            case Arguments(text):
                arguments.append(text)
            case CallBegun():
                begun = event
                arguments = []
            case CallEnded(complete=True):
                calls.append(Call(begun.id, begun.name, "".join(arguments)))
    return Message("assistant", "".join(content), "".join(reasoning), tuple(calls))
