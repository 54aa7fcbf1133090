"""The messages and tools of Anthropic's Messages API, and their translation to a Conversation."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from launcher.text import conversation
from server.api.common.bodies import Many, OpenObject, RequestModel, validate
from server.api.common.content import PARAGRAPH, Part, describe, text_of
from server.api.common.encoding import Json
from server.api.common.errors import invalid
from server.api.common.parts import Effort
from server.api.common.toolset import Toolset
from server.api.common.transcript import Transcript

_WHERE = ("messages",)


class AnthropicTool(RequestModel):
    """One entry of `tools`."""

    type: str = "custom"  # any other is a tool that only Anthropic's models know
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Many[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def translate(self) -> conversation.Tool:
        if not self.name:
            raise invalid("A tool needs a `name`.", "tools")
        description = self.description
        for example in self.input_examples:
            description += f"\nExample input: {json.dumps(example, ensure_ascii=False)}"
        return conversation.Tool(self.name, description, self.input_schema, self.strict)


class ToolChange(RequestModel):
    """What a `tool_addition` or a `tool_removal` names or defines."""

    type: str = ""
    name: str = ""
    definition: AnthropicTool | None = None


class Block(OpenObject):
    """One content block of a message, of any type."""

    type: str
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Many[Part] | Part = ""
    is_error: bool = False

    @property
    def is_call(self) -> bool:
        """Whether it calls a tool, which may be one that Anthropic's server ran."""
        return self.type.endswith("tool_use")

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")

    def call(self) -> conversation.Call:
        return conversation.Call(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class AnthropicMessage(RequestModel):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Many[Part] | None = None
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Effort = Field(default_factory=Effort)

    @property
    def begins_turn(self) -> bool:
        """Whether the user wrote this message. One with a tool result only continues a loop."""
        parts = self.content if isinstance(self.content, list) else []
        return self.role == "user" and all(part["type"] != "tool_result" for part in parts)


class AnthropicHistory:
    """Translates a request's system prompt, messages and tools into a Transcript and a Toolset."""

    def __init__(
        self,
        system: str | list[Json],
        messages: Sequence[AnthropicMessage],
        tools: Sequence[AnthropicTool],
    ) -> None:
        self.transcript = Transcript("messages")
        self.toolset = Toolset()
        self.effort: str | None = None  # the latest that a system message set
        self._offer(tools)
        if system:
            self.transcript.add_system(system, PARAGRAPH)
        turns = (index for index, message in enumerate(messages) if message.begins_turn)
        newest_turn = max(turns, default=0)
        for index, message in enumerate(messages):
            self.effort = message.output_config.effort or self.effort
            if message.clear_at == "never" or index >= newest_turn:
                self._add(message, ("messages", index, "content"))

    def _offer(self, tools: Sequence[AnthropicTool]) -> None:
        """Add the request's tools. Honour `defer_loading` only if the client can load tools.

        This server lacks Anthropic's hosted tool search, so a tool that depends on it is not
        deferred. Nor is any if all are marked, since the client then has no tool to load them with.
        """
        hosted_search = any(tool.type.startswith("tool_search") for tool in tools)
        loadable = not hosted_search and not all(tool.defer_loading for tool in tools)
        for tool in tools:
            if tool.type == "custom":
                self.toolset.offer(tool.translate(), tool.defer_loading and loadable)
            else:
                self.toolset.offer_hosted(tool.type)

    def _add(self, message: AnthropicMessage, where: tuple[str | int, ...]) -> None:
        """Translate one message. `where` is the path of its content in the body, for errors."""
        if message.content is None:
            if message.role != "system":
                raise invalid(f"A {message.role} message needs `content`.", "messages")
            return
        parts = message.content
        if isinstance(parts, str):
            parts = [{"type": "text", "text": parts}]
        blocks = [validate(Block, part, (*where, index)) for index, part in enumerate(parts)]
        has_result = any(block.is_result for block in blocks)
        for are_results, run in groupby(blocks, lambda block: block.is_result):
            if are_results:
                for block in run:
                    self._add_result(block)
                continue
            if message.role == "assistant":
                self._add_assistant_message(list(run))
                continue
            parts = [self._with_tools_loaded(block.as_json()) for block in run]
            if message.role == "system":
                self.transcript.add_system(parts, PARAGRAPH)
            else:
                self.transcript.add_user(parts, PARAGRAPH, beside_result=has_result)
        if not blocks and message.role == "assistant":
            self._add_assistant_message([])

    def _add_assistant_message(self, blocks: list[Block]) -> None:
        parts = [
            self._with_tools_loaded(block.as_json())
            for block in blocks
            if not block.is_call and block.type not in ("thinking", "redacted_thinking", "fallback")
        ]
        reasoning = "".join(block.thinking for block in blocks)
        calls = tuple(block.call() for block in blocks if block.is_call)
        self.transcript.add(conversation.Message("assistant", text_of(parts), reasoning, calls))

    def _add_result(self, block: Block) -> None:
        if isinstance(block.content, list):
            text = text_of([self._with_tools_loaded(part) for part in block.content], PARAGRAPH)
        else:
            text = describe(block.content)
        text = f"Error: {text}" if block.is_error else text
        self.transcript.add(conversation.Message("tool", text, call_id=block.tool_use_id))

    def _with_tools_loaded(self, part: Json) -> Json:
        """Apply a part that changes the tools, and return the text part that stands for it."""
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                text = self.toolset.load(name)
            case {"type": "tool_addition" | "tool_removal" as kind, "tool": change}:
                text = self._change_tools(kind, validate(ToolChange, change, _WHERE))
            case {"type": "compaction", "tool_changes": list(changes)}:
                changes = [self._with_tools_loaded(change) for change in changes]
                return part | {"tool_changes": changes}
            case _:
                return part
        return {"type": "text", "text": text}

    def _change_tools(self, kind: str, change: ToolChange) -> str:
        if change.definition and change.definition.type == "custom":
            return self.toolset.define(change.definition.translate())
        if change.type != "tool_reference":
            return "[A tool of Anthropic's servers was left out here.]"
        if kind == "tool_addition":
            return self.toolset.load(change.name)
        return self.toolset.remove(change.name)
