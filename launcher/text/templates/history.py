"""Rearranging a client's messages so that the chat template neither rejects nor drops any.

A tool loop is a run of tool calls and their results within one user turn. A reminder is a message
that an agent adds after a result, and that does not begin a new user turn.
"""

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
    """What one chat template can render. Anything else is rewritten as text in another message."""

    system: bool = True  # a system message may come first
    late_system: bool = True  # a system message may come later too
    any_order: bool = True  # user and assistant need not take turns
    tool_format: ToolFormat = GENERIC  # GENERIC: calls and results are shown as text
    example: str = ""  # a sample call, for the system message in which we describe the tools
    declares_tools: bool = False  # the template lists the tools itself
    tools_need_system: bool = False  # but only if there is a system message
    arguments_as_text: bool = False  # it takes a call's arguments as JSON text, not as a dict
    text_with_calls: bool = True  # one assistant message may have both text and calls
    parallel_calls: bool = True  # one assistant message may have several calls
    user_after_result: bool = True  # a user message may directly follow a tool result
    # Whether a user, system or assistant message may follow a result inside a tool loop without
    # changing the prompt before it. Many templates take it for a new turn, and drop the loop's
    # reasoning.
    user_in_loop: bool = True
    system_in_loop: bool = False
    answer_in_loop: bool = True

    def as_generic(self, example: str) -> "TemplateCapabilities":
        """Return a copy that shows calls as text, and each result as a user message."""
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
        """Whether a reminder must be appended to the last tool result's text."""
        return not (self.user_in_loop or self.system_in_loop)


def fit_messages(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Entry]:
    """Convert messages to entries that the template accepts.

    Apart from the order of the roles around it, nothing later in the conversation affects how a
    message is converted. The start of the prompt therefore stays the same as a conversation grows,
    and the prompt cache can reuse it.
    """
    num_instructions = count_instructions(messages)
    system = _joined(*(message.content for message in messages[:num_instructions]))
    rest = list(
        _with_results_in_order(_merged(messages[num_instructions:], "assistant"), capabilities)
    )
    for index, message in enumerate(rest):
        before_user = index + 1 < len(rest) and rest[index + 1].role == "user"
        stays_system = message.reminder or (capabilities.late_system and before_user)
        if message.role == "system" and not stays_system:
            rest[index] = Message("user", message.content)
    if num_instructions and not capabilities.system:
        rest = _merged([Message("user", system), *rest], "user")
    if not capabilities.any_order:
        rest = _merged(rest, "user")
    if not capabilities.user_after_result:
        rest = _merged(rest, "user", into="tool")
    if not rest or rest[0].role != "user":
        has_user = any(message.role == "user" and not message.reminder for message in rest)
        if not (capabilities.any_order and has_user):
            rest = [Message("user"), *rest]
    first = [Message("system", system)] if num_instructions and capabilities.system else []
    return [to_entry(message, capabilities) for message in first + rest]


def count_instructions(messages: Sequence[Message]) -> int:
    """Count the system messages that a conversation begins with."""
    return next(
        (index for index, message in enumerate(messages) if message.role != "system"), len(messages)
    )


def to_entry(message: Message, capabilities: TemplateCapabilities) -> Entry:
    """Convert a message to the dict that chat templates take.

    The reasoning goes under each of the three keys that templates look for.
    """

    def function(call: Call) -> Entry:
        arguments = parse_arguments(call.arguments)
        text = json.dumps(arguments, ensure_ascii=False)
        return {
            "name": call.name,
            "arguments": text if capabilities.arguments_as_text else arguments,
        }

    calls = [
        {"id": call.id, "type": "function", "function": function(call)} for call in message.calls
    ]
    optional = {
        **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning),
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "name": message.name,
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}


def _merged(messages: Sequence[Message], role: str, into: str = "") -> list[Message]:
    """Merge each message of `role` into the previous one, if that one has the role `into`.

    `into` defaults to `role`. An empty assistant message is dropped.
    """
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


def _with_results_in_order(
    messages: list[Message], capabilities: TemplateCapabilities
) -> Iterator[Message]:
    """Put each tool result right after its call, in order: many templates pair them by position."""
    starts = [
        index for index, message in enumerate(messages) if message.role == "assistant" or not index
    ]
    numbers = count()
    for start, stop in zip(starts, [*starts[1:], len(messages)], strict=False):
        turn = messages[start:stop]
        if turn[0].calls:
            results, other_messages = _pair_results(turn[0].calls, turn[1:])
            reminders = list(takewhile(is_reminder, other_messages))
            inside, after = _place_reminders(reminders, capabilities)
            if inside:
                last = max(results, default=0)
                result = results.get(last, Message("tool"))
                results[last] = replace(result, content=_joined(result.content, *inside))
            yield from _calls_and_results(turn[0], results, capabilities, numbers)
            yield from after
            turn = other_messages[len(reminders) :]
        for message in turn:  # a tool result that is left here has no matching call
            yield _as_text([message]) if message.role == "tool" else message


def is_reminder(message: Message) -> bool:
    """Tell whether a message after a call is the agent's addition, and not the user's next turn.

    Claude Code's reminders are known by their tag too, since proxies send them as the user's.
    A result that matches no call counts as one as well, since no person wrote it.
    """
    if message.role != "user" or message.reminder:
        return True
    text = message.content.strip()
    return text.startswith("<system-reminder>") and text.endswith("</system-reminder>")


def _place_reminders(
    reminders: Sequence[Message], capabilities: TemplateCapabilities
) -> tuple[list[str], list[Message]]:
    """Return the texts to append to the last tool result, and the messages to put after it.

    Many templates drop the loop's reasoning at a user message. With those, a reminder must not be a
    user message.
    """
    inside: list[str] = []
    after: list[Message] = []
    for message in reminders:
        if message.role == "system" and capabilities.system_in_loop:
            after.append(replace(message, reminder=True))
        elif capabilities.user_in_loop:
            text = write_result(message.content) if message.role == "tool" else message.content
            after.append(Message("user", text, reminder=True))
        elif after and message.role != "tool":
            after[-1] = replace(after[-1], content=_joined(after[-1].content, message.content))
        else:
            inside.append(message.content)
    return inside, after


def _pair_results(
    calls: Sequence[Call], later: list[Message]
) -> tuple[dict[int, Message], list[Message]]:
    """Match results to calls. Return the results by their call's index, and the other messages.

    A result that has no call id is matched by its position.
    """
    indexes_by_id: dict[str, list[int]] = {}
    for index in reversed(range(len(calls))):
        indexes_by_id.setdefault(calls[index].id, []).append(index)
    results: dict[int, Message] = {}
    other_messages: list[Message] = []
    for message in later:
        key = message.call_id or calls[min(len(results), len(calls) - 1)].id
        if message.role == "tool" and indexes_by_id.get(key):
            results[indexes_by_id[key].pop()] = message
        else:
            other_messages.append(message)
    return dict(sorted(results.items())), other_messages


def _calls_and_results(
    message: Message,
    results: dict[int, Message],
    capabilities: TemplateCapabilities,
    numbers: Iterator[int],
) -> Iterator[Message]:
    """Yield an assistant message's calls and their results in a form that the template accepts.

    `numbers` counts the calls of the whole conversation, for formats that derive ids from that.
    """
    if capabilities.tool_format is GENERIC:
        written = [write_call(call.name, parse_arguments(call.arguments)) for call in message.calls]
        content = "\n".join(filter(None, [message.content, *written]))
        yield replace(message, content=content, calls=())
        if results:
            yield _as_text(list(results.values()))
        return
    calls = [
        replace(call, id=capabilities.tool_format.history_id(call, next(numbers)))
        for call in message.calls
    ]
    if message.content and not capabilities.text_with_calls:
        if capabilities.answer_in_loop:
            yield Message("assistant", message.content)
        else:
            message = replace(message, reasoning=_joined(message.reasoning, message.content))
        message = replace(message, content="")
    size = len(calls) if capabilities.parallel_calls else 1
    for first in range(0, len(calls), size):
        yield replace(message, calls=calls[first : first + size])
        message = Message("assistant")
        for index in range(first, first + size):
            if index in results:
                yield replace(results[index], call_id=calls[index].id, name=calls[index].name)


def _as_text(results: list[Message]) -> Message:
    """Return tool results as one user message, in the generic format."""
    return Message("user", "\n".join(write_result(result.content) for result in results))


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
