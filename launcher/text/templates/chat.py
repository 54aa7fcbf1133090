"""Rendering one conversation as a prompt, and deciding how to parse and constrain its output."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.text.conversation import Call, Conversation, Message, NamedTool, Tool
from launcher.text.grammar.spec import GrammarSpec, answer_grammar, constrains_calls
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt, ParserConfig, Section
from launcher.text.quoting import Quoter
from launcher.text.templates.detection import GENERIC_EXAMPLE, with_loop_rules
from launcher.text.templates.history import (
    TemplateCapabilities,
    count_instructions,
    fit_messages,
    is_reminder,
)
from launcher.text.templates.template import Template, declaration, thinking_requested
from launcher.text.templates.tool_schemas import show_whole_schema
from launcher.text.tools.generic import GENERIC
from launcher.text.tools.mlx_lm_parser import MlxLmToolParser
from launcher.text.tools.signatures import pack_signatures

_CUT = "\ue000cut\ue000"  # marks the end of a message that is to be continued


class RenderedChat:
    """One conversation, validated and rendered with one chat template.

    `text` and the likely continuations have a quote mark in each control token that is to be
    tokenized as plain text.
    """

    def __init__(
        self,
        conversation: Conversation,
        template: Template,
        capabilities: TemplateCapabilities,
        reasoning_format: ReasoningFormat,
        quoter: Quoter,
    ) -> None:
        conversation = _checked(conversation)
        self._conversation = conversation
        # mlx-lm's parsers have no grammar, so constrained calls use the generic format.
        if (
            conversation.tools
            and isinstance(capabilities.tool_format, MlxLmToolParser)
            and constrains_calls(conversation)
        ):
            capabilities = capabilities.as_generic(GENERIC_EXAMPLE)
        options = {
            name: value for name, value in conversation.variables.items() if isinstance(value, bool)
        }
        has_calls = any(message.calls for message in conversation.messages)
        if options and has_calls and capabilities.tool_format is not GENERIC:
            capabilities = with_loop_rules(template, capabilities, options)
        self._template = template
        self._capabilities = capabilities
        self._reasoning_format = reasoning_format
        self._variables = template.variables(conversation)
        if "documents" in self._variables:
            self._variables["documents"] = quoter.data(self._variables["documents"])
        self._messages = [quoter.message(message) for message in conversation.messages]
        self._tools = [quoter.tool(tool) for tool in conversation.tools if not tool.deferred]
        self._declared_tools = [
            show_whole_schema(tool, self._render_declaration)
            for tool in (self._tools if capabilities.declares_tools else ())
        ]
        self.text, self._section = (
            self._render_continuation()
            if conversation.continue_last
            else self._render_new_message()
        )

    @property
    def parser_config(self) -> ParserConfig:
        """What the output parser should expect in the completion."""
        conversation = self._conversation
        return ParserConfig(
            self._section,
            conversation.continue_last,
            self._capabilities.tool_format if conversation.tools else None,
            pack_signatures(conversation.tools),
            None if conversation.parallel_calls else 1,
            conversation.output_schema is not None,
        )

    @property
    def grammar_spec(self) -> GrammarSpec | None:
        """The description of the completion's grammar, or None if it needs none."""
        conversation = self._conversation
        reasoning_format = self._reasoning_format
        tool_format = self._capabilities.tool_format if conversation.tools else None
        if not (
            constrains_calls(conversation)
            or conversation.output_schema is not None
            or tool_format is GENERIC
        ):
            return None
        closed = self.text.rstrip().endswith(reasoning_format.think_close)
        skips_reasoning = (
            closed or thinking_requested(conversation) is False
        ) and not reasoning_format.next_header
        return answer_grammar(
            conversation,
            reasoning_format,
            tool_format,
            "text" if skips_reasoning else self._section,
        )

    def likely_continuations(self) -> Iterator[str]:
        """Yield the prompts that are likely to come later, for `find_boundaries`.

        They are another chat with the same system prompt and tools, the user's next turn, and the
        turn after a tool call. Templates drop earlier reasoning, so even those may diverge early.
        After a tool's result, an agent may also add a reminder, or remove those that it has added.
        """
        messages = self._messages
        tools = self._tools
        system = messages[: count_instructions(messages)]
        continuations = [[*system, Message("user", _CUT)]] if system or tools else []
        continuations.append([*messages, Message("assistant", _CUT), Message("user", _CUT)])
        if tools:
            call = Message("assistant", calls=[Call("", tools[0].name, "{}")])
            next_step = [call, Message("tool", _CUT)]
            continuations.append([*messages, *next_step])
            if without_reminders := _before_last_reminders(messages):
                continuations.append([*without_reminders, *next_step])
            elif messages[-1].role == "tool" and self._capabilities.reminders_join_results:
                continuations.append([*messages, Message("system", _CUT)])
        for continuation in continuations:
            try:
                yield self._render(continuation)
            except BadPrompt:
                continue

    def _render_new_message(self) -> tuple[str, Section]:
        """Render the prompt for a new assistant message. Return it and the section it ends in."""
        text = self._render(self._messages)
        section = self._reasoning_format.first_section(text)
        # The template has no switch.
        if section == "reasoning" and thinking_requested(self._conversation) is False:
            return text + self._reasoning_format.think_close, "start"
        return text, section

    def _render_continuation(self) -> tuple[str, Section]:
        """Render a prompt that ends inside the last message. Return it and that section."""
        *earlier, last = self._messages
        opening = self._reasoning_format.think_open
        closing = self._reasoning_format.think_close
        if opening and last.content.lstrip().startswith(opening) and closing not in last.content:
            text = self._render(earlier)
            opened = self._reasoning_format.first_section(text) == "reasoning"
            thought = last.content.partition(opening)[2].lstrip("\n") if opened else last.content
            return text + thought, "reasoning"
        rendered = self._render(
            [*earlier, replace(last, content=last.content + _CUT)], prompt=False
        )
        if _CUT not in rendered:
            raise BadPrompt("The model's chat template does not show the message to continue.")
        return rendered.rpartition(_CUT)[0], "text"

    def _render(self, messages: Sequence[Message], prompt: bool = True) -> str:
        """Render messages with the tools, declared by the template or else in a system message."""
        capabilities = self._capabilities
        tools = self._tools
        if tools and capabilities.declares_tools:
            system = [Message("system")] if capabilities.tools_need_system else []
            entries = fit_messages([*system, *messages], capabilities)
            with suppress(BadPrompt):  # some templates walk a schema, and fail on its keywords
                return self._template.render(entries, self._declared_tools, self._variables, prompt)
        if tools:
            num_instructions = count_instructions(messages)
            messages = [
                *messages[:num_instructions],
                self._describe_tools(),
                *messages[num_instructions:],
            ]
        return self._template.render(
            fit_messages(messages, capabilities), (), self._variables, prompt
        )

    def _render_declaration(self, tool: Tool) -> str:
        """Render the smallest chat that has this tool. Return "" if the template rejects it."""
        system = [Message("system")] if self._capabilities.tools_need_system else []
        messages = [*system, Message("user", "Hi")]
        return self._template.try_render(fit_messages(messages, self._capabilities), [tool])

    def _describe_tools(self) -> Message:
        """Return a system message that lists the tools and shows how to call one."""
        tools = (declaration(tool)["function"] for tool in self._tools)
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return Message(
            "system",
            f"You can call these tools. The parameters of each are a JSON Schema.\n\n{listed}\n\n"
            f"To call one, write exactly this, with its name and arguments, and wait for the "
            f"result:\n\n{self._capabilities.example}\n\nIf you need no tool, answer as usual.",
        )


def _before_last_reminders(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages up to the last tool result if reminders follow it, and else none."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "tool":
            return messages[: index + 1] if index + 1 < len(messages) else ()
        if message.role == "assistant" or not is_reminder(message):
            break
    return ()


def _checked(conversation: Conversation) -> Conversation:
    """Validate a conversation, and return it with options that have no effect turned off."""
    if not any(message.content or message.calls for message in conversation.messages):
        raise BadPrompt("Every message is empty. Send some text.")
    choice = conversation.tool_choice
    last = conversation.messages[-1]
    names = [tool.name for tool in conversation.tools]
    if isinstance(choice, NamedTool) and choice.name not in names:
        message = f"tool_choice names {choice.name[:64]!r}, which is not in tools. Add it there."
        raise BadPrompt(message, "tool_choice")
    if choice == "required" and not names:
        raise BadPrompt("tool_choice requires a call, but there are no tools.", "tool_choice")
    if conversation.continue_last and (last.role != "assistant" or last.calls):
        raise BadPrompt("To be continued, the last message must be the assistant's, with no calls.")
    continued = conversation.continue_last and bool(last.content or last.reasoning)
    if continued and (conversation.output_schema is not None or choice not in ("auto", "none")):
        raise BadPrompt(
            "A begun answer cannot be held to a schema or a forced tool. Send only one."
        )
    if choice == "none" or not names:
        return replace(conversation, tools=(), tool_choice="none", continue_last=continued)
    return replace(conversation, continue_last=continued)
