"""Writing a conversation as the text of a prompt."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.text.conversation import Call, Conversation, Message, NamedTool, Tool
from launcher.text.grammar.spec import GrammarSpec, answer_grammar, holds_calls
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt, ParserConfig, Section
from launcher.text.quoting import Quoter
from launcher.text.templates.detection import GENERIC_EXAMPLE, with_loop_rules
from launcher.text.templates.history import (
    TemplateCapabilities,
    count_instructions,
    fit,
    is_reminder,
)
from launcher.text.templates.template import Template, declaration, thinks
from launcher.text.templates.tool_schemas import show_whole_schema
from launcher.text.tools.generic import GENERIC
from launcher.text.tools.mlx_lm_parser import MlxLmToolParser
from launcher.text.tools.signatures import pack_signatures

_CUT = "\ue000cut\ue000"  # marks the end of a message that is to be continued


class RenderedChat:
    """One conversation, checked and fitted to one template.

    `text` and the sequels have a quote mark in each control token that is to stay text.
    """

    def __init__(
        self,
        chat: Conversation,
        template: Template,
        dialect: TemplateCapabilities,
        markup: ReasoningFormat,
        quoter: Quoter,
    ) -> None:
        self._chat = chat = _checked(chat)
        if chat.tools and isinstance(dialect.tool_format, MlxLmToolParser) and holds_calls(chat):
            dialect = dialect.as_generic(GENERIC_EXAMPLE)
        options = {name: value for name, value in chat.variables.items() if isinstance(value, bool)}
        has_calls = any(message.calls for message in chat.messages)
        if options and has_calls and dialect.tool_format is not GENERIC:
            dialect = with_loop_rules(template, dialect, options)
        self._template, self._dialect, self._markup = template, dialect, markup
        self._variables = template.variables(chat)
        if "documents" in self._variables:
            self._variables["documents"] = quoter.data(self._variables["documents"])
        self._messages = [quoter.message(message) for message in chat.messages]
        self._tools = [quoter.tool(tool) for tool in chat.tools if not tool.deferred]
        self._declared_tools = [
            show_whole_schema(tool, self._declaration)
            for tool in (self._tools if dialect.declares_tools else ())
        ]
        self.text, self._section = self._continued() if chat.continue_last else self._begun()

    @property
    def parser_config(self) -> ParserConfig:
        chat = self._chat
        return ParserConfig(
            self._section,
            chat.continue_last,
            self._dialect.tool_format if chat.tools else None,
            pack_signatures(chat.tools),
            None if chat.parallel_calls else 1,
            chat.output_schema is not None,
        )

    @property
    def grammar_spec(self) -> GrammarSpec | None:
        chat, markup = self._chat, self._markup
        tool_format = self._dialect.tool_format if chat.tools else None
        if not (holds_calls(chat) or chat.output_schema is not None or tool_format is GENERIC):
            return None
        closed = self.text.rstrip().endswith(markup.think_close)
        direct = (closed or thinks(chat) is False) and not markup.next_header
        return answer_grammar(chat, markup, tool_format, "text" if direct else self._section)

    def likely_continuations(self) -> Iterator[str]:
        """Yield prompts that are likely to come later.

        They are another chat with these instructions and tools, the user's next turn, and the turn
        after a call. Templates drop earlier reasoning, so even those may differ early. After a
        tool's result, an agent may also add a reminder, or take back those that it has added.
        """
        messages = self._messages
        tools = self._tools
        system = messages[: count_instructions(messages)]
        sequels = [[*system, Message("user", _CUT)]] if system or tools else []
        sequels.append([*messages, Message("assistant", _CUT), Message("user", _CUT)])
        if tools:
            call = Message("assistant", calls=[Call("", tools[0].name, "{}")])
            next_step = [call, Message("tool", _CUT)]
            sequels.append([*messages, *next_step])
            if without_reminders := _before_last_reminders(messages):
                sequels.append([*without_reminders, *next_step])
            elif messages[-1].role == "tool" and self._dialect.reminders_join_results:
                sequels.append([*messages, Message("system", _CUT)])
        for sequel in sequels:
            try:
                yield self._render(sequel)
            except BadPrompt:
                continue

    def _begun(self) -> tuple[str, Section]:
        text = self._render(self._messages)
        section = self._markup.first_section(text)
        if section == "reasoning" and thinks(self._chat) is False:  # the template has no switch
            return text + self._markup.think_close, "start"
        return text, section

    def _continued(self) -> tuple[str, Section]:
        *earlier, last = self._messages
        opening, closing = self._markup.think_open, self._markup.think_close
        if opening and last.content.lstrip().startswith(opening) and closing not in last.content:
            text = self._render(earlier)
            opened = self._markup.first_section(text) == "reasoning"
            thought = last.content.partition(opening)[2].lstrip("\n") if opened else last.content
            return text + thought, "reasoning"
        whole = self._render([*earlier, replace(last, content=last.content + _CUT)], prompt=False)
        if _CUT not in whole:
            raise BadPrompt("The model's chat template does not show the message to continue.")
        return whole.rpartition(_CUT)[0], "text"

    def _render(self, messages: Sequence[Message], prompt: bool = True) -> str:
        dialect, tools = self._dialect, self._tools
        if tools and dialect.declares_tools:
            shown = fit([Message("system")] * dialect.tools_need_system + [*messages], dialect)
            with suppress(BadPrompt):  # some templates walk a schema, and fail on its keywords
                return self._template.render(shown, self._declared_tools, self._variables, prompt)
        if tools:
            at = count_instructions(messages)
            messages = [*messages[:at], self._description(), *messages[at:]]
        return self._template.render(fit(messages, dialect), (), self._variables, prompt)

    def _declaration(self, tool: Tool) -> str:
        """Render the smallest chat that has this tool. Return nothing if the template refuses."""
        messages = [Message("system")] * self._dialect.tools_need_system + [Message("user", "Hi")]
        return self._template.attempt(fit(messages, self._dialect), [tool])

    def _description(self) -> Message:
        tools = (declaration(tool)["function"] for tool in self._tools)
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return Message(
            "system",
            f"You can call these tools. The parameters of each are a JSON Schema.\n\n{listed}\n\n"
            f"To call one, write exactly this, with its name and arguments, and wait for the "
            f"result:\n\n{self._dialect.example}\n\nIf you need no tool, answer as usual.",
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


def _checked(chat: Conversation) -> Conversation:
    if not any(message.content or message.calls for message in chat.messages):
        raise BadPrompt("Every message is empty. Send some text.")
    choice, last = chat.tool_choice, chat.messages[-1]
    names = [tool.name for tool in chat.tools]
    if isinstance(choice, NamedTool) and choice.name not in names:
        message = f"tool_choice names {choice.name[:64]!r}, which is not in tools. Add it there."
        raise BadPrompt(message, "tool_choice")
    if choice == "required" and not names:
        raise BadPrompt("tool_choice requires a call, but there are no tools.", "tool_choice")
    if chat.continue_last and (last.role != "assistant" or last.calls):
        raise BadPrompt("To be continued, the last message must be the assistant's, with no calls.")
    continued = chat.continue_last and bool(last.content or last.reasoning)
    if continued and (chat.output_schema is not None or choice not in ("auto", "none")):
        raise BadPrompt(
            "A begun answer cannot be held to a schema or a forced tool. Send only one."
        )
    if choice == "none" or not names:
        return replace(chat, tools=(), tool_choice="none", continue_last=continued)
    return replace(chat, continue_last=continued)
