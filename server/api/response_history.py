"""The input items and tools of OpenAI's Responses API, and their translation to a Conversation."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from launcher.text import conversation
from server.api.common.bodies import Many, OpenObject, RequestModel, validate
from server.api.common.content import PARAGRAPH, PICTURE, Part, describe, meaningful_fields, text_of
from server.api.common.custom_tools import InputFormat, custom_call, custom_tool
from server.api.common.errors import invalid, unsupported
from server.api.common.parts import Effort, OutputFormat
from server.api.common.toolset import Toolset
from server.api.common.transcript import Transcript

NOT_STORED = "(it stores nothing, so send the whole history in `input`, with `store: false`)"

_WHERE = ("input",)
_PART_TYPES = {"text", "image", "image_url", "refusal", "encrypted_content", PICTURE}
_TOOL_SEARCH = "tool_search"
_HOSTED_ARGUMENTS = ("action", "queries", "code", "revised_prompt")
_NOTICES = {"compaction", "current_time_reminder", "reasoning_deadline"}


class Callee(NamedTuple):
    """A tool as the client knows it. The model sees each as a function with a single name."""

    type: str  # "function", "custom" or "tool_search"
    namespace: str
    name: str


class ToolReference(OpenObject):
    """A mention of a tool, or of a namespace of tools, by name."""

    type: str
    name: str = ""
    namespace: str = ""

    @property
    def shown_name(self) -> str:
        """The name that the model sees, which includes the namespace."""
        return _TOOL_SEARCH if self.type == _TOOL_SEARCH else _qualified(self.namespace, self.name)


class ResponsesTool(OpenObject):
    """One entry of `tools`: a tool, or a namespace that holds tools."""

    type: str
    # Bounded, since a namespace's name is repeated for each of its tools.
    name: Annotated[str, Field(max_length=256)] = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat | None = None
    execution: str = ""
    tools: Many["ResponsesTool"] | None = None

    @property
    def is_run_by_client(self) -> bool:
        is_client_search = self.type == _TOOL_SEARCH and self.execution == "client"
        return self.type in ("function", "custom") or is_client_search

    def members(self, namespace: str = "") -> Iterator[tuple[str, "ResponsesTool"]]:
        """Yield this tool, or those of this namespace, each with its namespace's name."""
        if self.type != "namespace":
            yield namespace, self
        for tool in self.tools or ():
            yield from tool.members(self.name)

    def callee(self, namespace: str) -> Callee:
        name = _TOOL_SEARCH if self.type == _TOOL_SEARCH else self.name
        if not name:
            raise invalid(f"A {self.type} tool needs `name` beside `type`.", "tools")
        return Callee(self.type, namespace, name)

    def translate(self, shown_name: str) -> conversation.Tool:
        if self.type == "custom":
            return custom_tool(shown_name, self.description, self.format)
        return conversation.Tool(shown_name, self.description, self.parameters, self.strict)


class ToolList(RequestModel):
    tools: Many[ResponsesTool] = Field(default_factory=list)


class ToolEntry(RequestModel):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(RequestModel):
    replace: Many[ToolEntry] | None = None
    add: Many[ToolEntry] = Field(default_factory=list)
    remove: Many[ToolReference] = Field(default_factory=list)


class TextOptions(RequestModel):
    format: OutputFormat | None = None
    verbosity: str | None = None


class ConfigurationUpdate(RequestModel):
    """An input item that changes options or tools in the middle of a history."""

    reasoning: Effort = Field(default_factory=Effort)
    text: TextOptions = Field(default_factory=TextOptions)
    tools: ToolUpdate = Field(default_factory=ToolUpdate)


class Item(OpenObject):
    """One entry of `input`, of any type."""

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Many[Part] = ""
    summary: Many[Part] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = "{}"
    input: str = ""
    output: Any = ""

    @property
    def arguments_text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False)


class ResponsesHistory:
    """Translates a request's instructions, items and tools into a Transcript and a Toolset."""

    def __init__(
        self, instructions: str, items: Sequence[Item], tools: Sequence[ResponsesTool]
    ) -> None:
        self.transcript = Transcript("input")
        self.toolset = Toolset()
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        self._namespaces: dict[str, list[str]] = {}  # the same names, by their namespace
        self.effort: str | None = None  # these two are the latest that the history set
        self.format: OutputFormat | None = None
        self._has_begun = False  # a user or assistant message has been added
        self._offer(tools)
        if instructions:
            self.transcript.add_system(instructions)
        if items and items[-1].type == "compaction_trigger":
            raise unsupported("compaction on its side (a `compaction_trigger`)", "input")
        for item in items:
            self._add(item)

    def names_of(self, reference: ToolReference) -> list[str]:
        """Return the names, as the model sees them, of a tool or of a namespace's tools."""
        if reference.type == "namespace" and not reference.namespace:
            return self._namespaces.get(reference.name, [])
        is_named = reference.type in ("function", "custom")
        return [reference.shown_name] if is_named or reference.shown_name in self.callees else []

    def _add(self, item: Item) -> None:
        match item.type:
            case "message" if item.role:
                self._add_message(item)
            case "message" if not item.id or item.content:
                raise invalid("A message in `input` needs a `role`.", "input")
            case "message" | "item_reference":
                raise unsupported(f"references to earlier items {NOT_STORED}", "input")
            case "reasoning":
                text = text_of(item.content or item.summary or "", PARAGRAPH)
                self.transcript.add(conversation.Message("assistant", reasoning=text))
            case "function_call" | "tool_search_call":
                name = item.name if item.type == "function_call" else _TOOL_SEARCH
                name = _qualified(item.namespace, name)
                self._add_call(conversation.Call(item.call_id, name, item.arguments_text))
            case "custom_tool_call":
                name = _qualified(item.namespace, item.name)
                self._add_call(custom_call(item.call_id, name, item.input))
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item.call_id, _output_text(item.output))
            case "tool_search_output":
                tools = self._translate(validate(ToolList, item.as_json(), _WHERE).tools)
                text = "\n".join(map(self.toolset.define, tools))
                self._add_result(item.call_id, text or "No tool was found.")
            case "additional_tools":
                self._add_tools(validate(ToolList, item.as_json(), _WHERE).tools)
            case "configuration_update":
                self._update(validate(ConfigurationUpdate, item.as_json(), _WHERE))
            case "compaction_trigger":
                pass
            case _:
                self._add_built_in(item)

    def _add_message(self, item: Item) -> None:
        if item.role == "assistant":
            self.transcript.add(conversation.Message("assistant", text_of(item.content)))
        elif item.role == "user":
            self.transcript.add_user(item.content, PARAGRAPH)
        else:
            self.transcript.add_system(item.content, PARAGRAPH)
        self._has_begun |= item.role in ("user", "assistant")

    def _add_built_in(self, item: Item) -> None:
        """Add an item of one of OpenAI's built-in tools as a call, as its result, or as both.

        Such a tool's output never becomes assistant text, because control tokens are trusted there.
        """
        fields = item.as_json()
        name = item.name or item.type.removesuffix("_call")
        if item.type in _NOTICES:
            self.transcript.add(conversation.Message("system", describe(fields)))
        elif item.call_id and not item.type.endswith("_output"):
            fields.pop("status", None)
            arguments = json.dumps(meaningful_fields(fields), ensure_ascii=False)
            self._add_call(conversation.Call(item.call_id, name, arguments))
        elif item.type.endswith("_call"):
            hosted_arguments = {key: fields.pop(key) for key in _HOSTED_ARGUMENTS if key in fields}
            arguments = (
                json.dumps(hosted_arguments, ensure_ascii=False)
                if hosted_arguments
                else item.arguments_text
            )
            fields.pop("arguments", None)
            self._add_call(conversation.Call(item.id, name, arguments))
            self._add_result(item.id, describe(fields))
        else:
            self._add_result(item.call_id or item.id, describe(fields))

    def _add_call(self, call: conversation.Call) -> None:
        self.transcript.add(conversation.Message("assistant", calls=(call,)))

    def _add_result(self, call_id: str, text: str) -> None:
        self.transcript.add(conversation.Message("tool", text, call_id=call_id))

    def _add_tools(self, tools: Sequence[ResponsesTool]) -> None:
        """Add tools to the prompt's list or, once the chat has begun, define them in place."""
        if self._has_begun:
            self._announce([self.toolset.define(tool) for tool in self._translate(tools)])
        else:
            self._offer(tools)

    def _offer(self, tools: Sequence[ResponsesTool]) -> None:
        for tool in self._translate(tools):
            self.toolset.offer(tool)
        for _, member in chain.from_iterable(map(ResponsesTool.members, tools)):
            if not member.is_run_by_client:
                self.toolset.offer_hosted(member.type)

    def _update(self, update: ConfigurationUpdate) -> None:
        """Apply an update, and tell the model of any change of tools."""
        self.effort = update.reasoning.effort or self.effort
        self.format = update.text.format or self.format
        changes = update.tools
        lines: list[str] = []
        if changes.replace is not None:
            lines += map(self.toolset.remove, self.toolset.names)
        for reference in changes.remove:
            lines += map(self.toolset.remove, self.names_of(reference))
        for entry in [*(changes.replace or ()), *changes.add]:
            if entry.definition:
                lines += map(self.toolset.define, self._translate([entry.definition]))
            elif entry.reference:
                lines += map(self.toolset.load, self.names_of(entry.reference))
        self._announce(lines)

    def _announce(self, lines: list[str]) -> None:
        if lines:
            self.transcript.add(conversation.Message("system", "\n".join(lines)))

    def _translate(self, tools: Sequence[ResponsesTool]) -> list[conversation.Tool]:
        """Return the tools that the client runs, and record the client's name for each."""
        translated = []
        for namespace, tool in chain.from_iterable(map(ResponsesTool.members, tools)):
            if not tool.is_run_by_client:
                continue
            callee = tool.callee(namespace)
            shown_name = _qualified(namespace, callee.name)
            self.callees[shown_name] = callee
            self._namespaces.setdefault(namespace, []).append(shown_name)
            translated.append(tool.translate(shown_name))
        return translated


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _output_text(output: object) -> str:
    """Return a function's output as text. Data that is no list of parts is kept whole, as JSON."""
    if isinstance(output, str):
        return output
    if isinstance(output, dict) and output.get("type") == PICTURE:
        output = [output]
    if isinstance(output, list) and all(_is_part(element) for element in output):
        return text_of(output, PARAGRAPH)
    return json.dumps(output, ensure_ascii=False)


def _is_part(element: object) -> bool:
    kind = element.get("type") if isinstance(element, dict) else None
    return isinstance(kind, str) and (kind.startswith(("input_", "output_")) or kind in _PART_TYPES)
