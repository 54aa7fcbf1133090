"""What an answer consists of, in the order in which the model writes it.

A call is `CallBegun`, any number of `Arguments` and `CallEnded`, with no other event among them.
`End` comes last, once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from launcher.text.conversation import Call, Message

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next piece of the open call's JSON object."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """A call that is not `complete` was cut off or malformed, and must not be delivered as a call.

    Its pieces never add up to valid JSON, so a client that has already seen them cannot run it.
    """

    complete: bool = True


@dataclass(frozen=True, slots=True)
class End:
    reason: Finish
    stop: str | None = None  # the client's stop string that ended the answer


Event = Text | Reasoning | CallBegun | Arguments | CallEnded | End


def gather(events: Iterable[Event]) -> Message:
    """The assistant's message that these events make up, with its complete calls."""
    content, reasoning, arguments, calls = [], [], [], []
    for event in events:
        match event:
            case Text(text):
                content.append(text)
            case Reasoning(text):
                reasoning.append(text)
            case Arguments(text):
                arguments.append(text)
            case CallBegun():
                begun, arguments = event, []
            case CallEnded(complete=True):
                calls.append(Call(begun.id, begun.name, "".join(arguments)))
    return Message("assistant", "".join(content), "".join(reasoning), tuple(calls))
