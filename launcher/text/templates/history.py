"""Fitting a client's messages to what a template can show, so that none is refused or lost."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile

from launcher.text.conversation import Call, Message, parse_arguments
from launcher.text.templates.template import Entry
from launcher.text.tools.format import ToolFormat
from launcher.text.tools.generic import GENERIC, write_call, write_result


@dataclass(frozen=True)
class TemplateCapabilities:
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
    # In a tool loop: whether these may follow a result and leave the earlier prompt as it is.
    user_in_loop: bool = True
    system_in_loop: bool = False
    answer_in_loop: bool = True

    def as_generic(self, example: str) -> "TemplateCapabilities":
        """Return this dialect with calls and results as text, where a result is a user's turn."""
        return replace(
            self,
            tool_format=GENERIC,
            example=example,
            declares_tools=False,
            user_in_loop=True,
            system_in_loop=False,
        )

    @property
    def reminders_join_results(self) -> bool:
        return not (self.user_in_loop or self.system_in_loop)


def fit(messages: Sequence[Message], dialect: TemplateCapabilities) -> list[Entry]:
    """What a message becomes never depends on a later turn, so a prompt's start stays the same."""
    leading = count_instructions(messages)
    system = _joined(*(message.content for message in messages[:leading]))
    rest = list(_with_results(_merged(messages[leading:], "assistant"), dialect))
    for at, message in enumerate(rest):
        before_user = at + 1 < len(rest) and rest[at + 1].role == "user"
        stays_system = message.reminder or (dialect.late_system and before_user)
        if message.role == "system" and not stays_system:
            rest[at] = Message("user", message.content)
    if leading and not dialect.system:
        rest = _merged([Message("user", system), *rest], "user")
    if not dialect.any_order:
        rest = _merged(rest, "user")
    if not dialect.user_after_result:
        rest = _merged(rest, "user", into="tool")
    if not rest or rest[0].role != "user":
        has_user = any(message.role == "user" and not message.reminder for message in rest)
        needs_user = not (dialect.any_order and has_user)
        rest = [Message("user")] * needs_user + rest
    first = [Message("system", system)] if leading and dialect.system else []
    return [entry(message, dialect) for message in first + rest]


def count_instructions(messages: Sequence[Message]) -> int:
    """The system messages that a conversation begins with."""
    return next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))


def entry(message: Message, dialect: TemplateCapabilities) -> Entry:
    def function(call: Call) -> Entry:
        arguments = parse_arguments(call.arguments)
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


def _with_results(messages: list[Message], dialect: TemplateCapabilities) -> Iterator[Message]:
    """Puts each result right after its call, in order: many templates pair them by place."""
    starts = [at for at, message in enumerate(messages) if message.role == "assistant" or not at]
    numbers = count()
    for start, stop in zip(starts, [*starts[1:], len(messages)], strict=False):
        turn = messages[start:stop]
        if turn[0].calls:
            results, others = _paired(turn[0].calls, turn[1:])
            reminders = list(takewhile(is_reminder, others))
            inside, after = _place_reminders(reminders, dialect)
            if inside:
                last = max(results, default=0)
                result = results.get(last, Message("tool"))
                results[last] = replace(result, content=_joined(result.content, *inside))
            yield from _exchange(turn[0], results, dialect, numbers)
            yield from after
            turn = others[len(reminders) :]
        for message in turn:  # a result that is left has lost its call
            yield _as_text([message]) if message.role == "tool" else message


def is_reminder(message: Message) -> bool:
    """Tell whether a message after a call is the agent's addition, and not the user's next turn.

    Claude Code's reminders are known by their tag too, since proxies send them as the user's.
    """
    if message.role != "user" or message.reminder:
        return True
    text = message.content.strip()
    return text.startswith("<system-reminder>") and text.endswith("</system-reminder>")


def _place_reminders(
    reminders: Sequence[Message], dialect: TemplateCapabilities
) -> tuple[list[str], list[Message]]:
    """Return the texts to add to the last tool result, and the messages to put after it.

    Many templates drop the loop's reasoning at a user's message, so there a reminder is none.
    """
    inside: list[str] = []
    after: list[Message] = []
    for message in reminders:
        if message.role == "system" and dialect.system_in_loop:
            after.append(replace(message, reminder=True))
        elif dialect.user_in_loop:
            text = write_result(message.content) if message.role == "tool" else message.content
            after.append(Message("user", text, reminder=True))
        elif after and message.role != "tool":
            after[-1] = replace(after[-1], content=_joined(after[-1].content, message.content))
        else:
            inside.append(message.content)
    return inside, after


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
    message: Message,
    results: dict[int, Message],
    dialect: TemplateCapabilities,
    numbers: Iterator[int],
) -> Iterator[Message]:
    if dialect.tool_format is GENERIC:
        written = [write_call(call.name, parse_arguments(call.arguments)) for call in message.calls]
        content = "\n".join(filter(None, [message.content, *written]))
        yield replace(message, content=content, calls=())
        yield from [_as_text(list(results.values()))] if results else []
        return
    calls = [replace(c, id=dialect.tool_format.history_id(c, next(numbers))) for c in message.calls]
    if message.content and not dialect.text_with_calls:
        if dialect.answer_in_loop:
            yield Message("assistant", message.content)
        else:
            message = replace(message, reasoning=_joined(message.reasoning, message.content))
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


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
