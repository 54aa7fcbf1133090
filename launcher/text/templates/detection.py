"""Detecting what a chat template supports, by rendering small chats and reading the result."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import regex

from launcher.text.conversation import Call, Message, Tool
from launcher.text.parsing.events import gather
from launcher.text.parsing.reader import Malformed, Reader
from launcher.text.prompt import BadPrompt
from launcher.text.templates.history import TemplateCapabilities, to_entry
from launcher.text.templates.template import Template
from launcher.text.tools.calls import Calls
from launcher.text.tools.format import ToolFormat
from launcher.text.tools.generic import GENERIC, write_call
from launcher.text.tools.mlx_lm_parser import MlxLmToolParser
from launcher.text.tools.registry import FORMATS
from launcher.text.tools.signatures import signature

_ARGUMENTS = {"argument_name": "argument value"}
_PARAMETERS = {"argument_name": {"type": "string", "description": "Any text"}}
_TOOL = Tool("tool_name", "<described>", {"type": "object", "properties": _PARAMETERS})
_CALL = Call("a1b2c3d4e", _TOOL.name, json.dumps(_ARGUMENTS))
_SYSTEM = Message("system", "<instructed>")
_USER = Message("user", "<asked>")
_ANSWER = Message("assistant", "<answered>")
_AGAIN = Message("user", "<asked again>")

GENERIC_EXAMPLE = write_call(_TOOL.name, _ARGUMENTS)


def detect_capabilities(template: Template, tokenizer: Any) -> TemplateCapabilities:
    """Find which message orders and which tool format a chat template supports.

    The tool format is the first that can parse a sample call as the template renders it. A template
    that matches none gets the generic format.
    """

    @cache
    def render(capabilities: TemplateCapabilities, *messages: Message) -> str:
        tools = [] if capabilities.tool_format is GENERIC else [_TOOL]
        return template.try_render([to_entry(message, capabilities) for message in messages], tools)

    def shows(capabilities: TemplateCapabilities, *messages: Message) -> bool:
        """Return whether every message appears in the prompt, in order."""
        texts = (regex.escape(message.content) for message in messages)
        return bool(regex.search("(?s)" + ".*".join(texts), render(capabilities, *messages)))

    plain = TemplateCapabilities(example=GENERIC_EXAMPLE)
    plain = replace(
        plain,
        system=shows(plain, _SYSTEM, _USER),
        late_system=shows(plain, _USER, _ANSWER, _SYSTEM, _AGAIN),
        any_order=shows(plain, _ANSWER, _USER, _AGAIN),
    )
    mlx_lm_formats = [MlxLmToolParser(tokenizer)] if tokenizer.has_tool_calling else []
    for tool_format, as_text in product([*FORMATS, *mlx_lm_formats], (False, True)):
        native = replace(plain, tool_format=tool_format, arguments_as_text=as_text)
        call, result = _sample_exchange(tool_format, 0)
        written = render(native, _USER, call, result).partition(_USER.content)[2]
        written, separator, _ = written.partition(result.content)
        if not separator or not (example := _read_back(tool_format, written)):
            continue
        second, second_result = _sample_exchange(tool_format, 1)
        both = replace(call, calls=(*call.calls, *second.calls))
        parallel = render(native, _USER, both, result, second_result)
        call_with_text = replace(call, content="<announced>", reasoning="<reasoned>")
        with_text = render(native, _USER, call_with_text, result, _ANSWER, _AGAIN)
        instructed = render(native, _SYSTEM, _USER, _ANSWER, _SYSTEM, _AGAIN)  # may repeat tools
        system = [_SYSTEM] if plain.system else []
        declared = _TOOL.description in render(native, *system, _USER)
        native = replace(
            native,
            late_system=plain.late_system and instructed.count(_TOOL.description) < 2,
            example=example,
            declares_tools=declared,
            tools_need_system=declared and _TOOL.description not in render(native, _USER),
            text_with_calls=call_with_text.content in with_text and "argument value" in with_text,
            parallel_calls=parallel.count("argument value") == 2,
            user_after_result=shows(native, _USER, call, result, _AGAIN),
        )
        return with_loop_rules(template, native, {})
    return plain


def with_loop_rules(
    template: Template, capabilities: TemplateCapabilities, options: Mapping[str, bool]
) -> TemplateCapabilities:
    """Detect which messages can be added to a tool loop without changing the prompt before them.

    Many templates drop earlier reasoning at a user message, which also defeats the prompt cache.
    `options` are a client's variables for the template, such as `preserve_thinking`.
    """
    call, result = _sample_exchange(capabilities.tool_format, 0)
    call = replace(call, reasoning="<reasoned>")
    system = [_SYSTEM] if capabilities.system else []
    loop = [*system, _USER, call, result]
    next_step = _sample_exchange(capabilities.tool_format, 1)

    def render(messages: list[Message], thinking: bool = True) -> str:
        entries = [to_entry(message, capabilities) for message in messages]
        with suppress(BadPrompt):
            return template.render(entries, [_TOOL], {**options, **template.switches(thinking)})
        return ""

    def extends(earlier: list[Message], *added: Message) -> bool:
        """Tell whether the prompt stays the same up to the end of the last earlier text."""
        for thinking in (True, False):
            before, separator, _ = render(earlier, thinking).partition(earlier[-1].content)
            if not separator or not render([*earlier, *added], thinking).startswith(
                before + separator
            ):
                return False
        return True

    def fits(message: Message) -> bool:
        """Return whether the message can follow a tool result, and a next step can follow it."""
        if not extends(loop, message):
            return False
        # Some templates rewrite the last step at each new one, whatever stands between them.
        return extends([*loop, message], *next_step) or not extends(loop, *next_step)

    def ending(message: Message) -> str:
        return render([*loop, message]).partition(message.content)[2]

    instruction = Message("system", _AGAIN.content)
    asks_for_answer = ending(instruction) == ending(_AGAIN)
    return replace(
        capabilities,
        user_in_loop=fits(_AGAIN),
        system_in_loop=capabilities.late_system and fits(instruction) and asks_for_answer,
        answer_in_loop=extends(loop, _ANSWER, *next_step) or call.reasoning not in render(loop),
    )


def _sample_exchange(tool_format: ToolFormat, number: int) -> tuple[Message, Message]:
    """Return a sample assistant message with one call, and that call's result."""
    call = replace(_CALL, id=tool_format.history_id(replace(_CALL, id=f"call{number:05}"), number))
    result = Message("tool", f"<returned {number}>", call_id=call.id, name=call.name)
    return Message("assistant", calls=(call,)), result


def _read_back(tool_format: ToolFormat, text: str) -> str | None:
    """Return the text of the sample call if this format parses it exactly, or else None."""
    if not (opening := regex.search(tool_format.opening, text)):
        return None
    if not all(marker in text for marker in tool_format.required_markers):
        return None
    if isinstance(tool_format, MlxLmToolParser):  # mlx-lm has matched it to the template already
        ending = text.find(tool_format.call_close, opening.end()) + len(tool_format.call_close)
        return text[opening.start() : ending] if "argument value" in text else None
    reader = Reader()
    calls = Calls({_TOOL.name: signature(_TOOL.parameters)}, None, [])
    reader.add(text)
    reader.at = opening.end()
    reader.end(cut_off=False)
    with suppress(Malformed):  # some templates forget to close the section
        next(tool_format.read(reader, calls), None)
    parsed = [(call.name, call.arguments) for call in gather(calls.events).calls]
    return text[opening.start() : reader.at] if parsed == [(_CALL.name, _CALL.arguments)] else None
