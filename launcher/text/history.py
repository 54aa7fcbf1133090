"""Fitting a client's messages to what a template can show, so that none is refused or lost."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pydantic_core import from_json

from launcher.text.conversation import Call, Message
from launcher.text.template import Entry
from launcher.text.tools.format import ToolFormat
from launcher.text.tools.generic import GENERIC, write_call, write_result


@dataclass(frozen=True)
class Dialect:
    """What one template can show. What it cannot becomes text in a message that it can."""

    system: bool = True
    late_system: bool = True
    any_order: bool = True  # user and assistant need not take turns
    tool_format: ToolFormat = GENERIC  # GENERIC: calls and results are shown as text
    example: str = ""  # of a call, for when we describe the tools
    declares_tools: bool = False
    tools_need_system: bool = False
    arguments_as_text: bool = False
    text_with_calls: bool = True
    parallel_calls: bool = True
    user_after_result: bool = True


def fit(messages: Sequence[Message], dialect: Dialect) -> list[Entry]:
    """What a message becomes never depends on a later turn, so a prompt's start stays the same."""
    leading = count_instructions(messages)
    system = _joined(*(message.content for message in messages[:leading]))
    rest = list(_with_results(_merged(messages[leading:], "assistant"), dialect))
    for at, message in enumerate(rest):
        before_user = at + 1 < len(rest) and rest[at + 1].role == "user"
        if message.role == "system" and not (dialect.late_system and before_user):
            rest[at] = Message("user", message.content)
    if leading and not dialect.system:
        rest = _merged([Message("user", system), *rest], "user")
    if not dialect.any_order:
        rest = _merged(rest, "user")
    if not dialect.user_after_result:
        rest = _merged(rest, "user", into="tool")
    if not rest or rest[0].role != "user":
        needs_user = not dialect.any_order or all(message.role != "user" for message in rest)
        rest = [Message("user")] * needs_user + rest
    first = [Message("system", system)] if leading and dialect.system else []
    return [entry(message, dialect) for message in first + rest]


def count_instructions(messages: Sequence[Message]) -> int:
    """The system messages that a conversation begins with."""
    return next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))


def entry(message: Message, dialect: Dialect) -> Entry:
    def function(call: Call) -> Entry:
        arguments = _as_object(call.arguments)
        text = json.dumps(arguments, ensure_ascii=False)
        return {"name": call.name, "arguments": text if dialect.arguments_as_text else arguments}

    calls = [{"id": c.id, "type": "function", "function": function(c)} for c in message.calls]
    optional = {
        **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning),
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "name": message.name,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **given}


def _merged(messages: Sequence[Message], role: str, into: str = "") -> list[Message]:
    """Joins each message of this role to the one before, if that has the same role, or `into`."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message.role == role and runs[-1][0].role == (into or role):
            runs[-1].append(message)
        elif message.role != "assistant" or message.content or message.calls or message.reasoning:
            runs.append([message])
    return [
        replace(
            run[0],
            content=_joined(*(message.content for message in run)),
            reasoning=_joined(*(message.reasoning for message in run)),
            calls=[call for message in run for call in message.calls],
        )
        for run in runs
    ]


def _with_results(messages: list[Message], dialect: Dialect) -> Iterator[Message]:
    """Puts each result right after its call, in order: many templates pair them by place."""
    starts = [at for at, message in enumerate(messages) if message.role == "assistant" or not at]
    numbers = count()
    for start, stop in zip(starts, [*starts[1:], len(messages)], strict=False):
        turn = messages[start:stop]
        if turn[0].calls:
            results, others = _paired(turn[0].calls, turn[1:])
            yield from _exchange(turn[0], results, dialect, numbers)
            turn = others
        for message in turn:  # a result that is left has lost its call
            yield _as_text([message]) if message.role == "tool" else message


def _paired(
    calls: Sequence[Call], later: list[Message]
) -> tuple[dict[int, Message], list[Message]]:
    places: dict[str, list[int]] = {}
    for at in reversed(range(len(calls))):
        places.setdefault(calls[at].id, []).append(at)
    results, others = dict[int, Message](), list[Message]()
    for message in later:
        key = message.call_id or calls[min(len(results), len(calls) - 1)].id
        if message.role == "tool" and places.get(key):
            results[places[key].pop()] = message
        else:
            others.append(message)
    return dict(sorted(results.items())), others


def _exchange(
    message: Message, results: dict[int, Message], dialect: Dialect, numbers: Iterator[int]
) -> Iterator[Message]:
    if dialect.tool_format is GENERIC:
        written = [write_call(call.name, _as_object(call.arguments)) for call in message.calls]
        content = "\n".join(filter(None, [message.content, *written]))
        yield replace(message, content=content, calls=())
        yield from [_as_text(list(results.values()))] if results else []
        return
    calls = [replace(c, id=dialect.tool_format.history_id(c, next(numbers))) for c in message.calls]
    if message.content and not dialect.text_with_calls:
        yield Message("assistant", message.content)
        message = replace(message, content="")
    size = len(calls) if dialect.parallel_calls else 1
    for first in range(0, len(calls), size):
        yield replace(message, calls=calls[first : first + size])
        message = Message("assistant")
        for at in range(first, first + size):
            if at in results:
                yield replace(results[at], call_id=calls[at].id, name=calls[at].name)


def _as_text(results: list[Message]) -> Message:
    return Message("user", "\n".join(write_result(result.content) for result in results))


def _as_object(arguments: str) -> dict[str, Any]:
    """Templates expect an object, and a history may hold a call that was cut off."""
    try:
        value = from_json(arguments or "{}", allow_inf_nan=False, cache_strings=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": arguments}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
