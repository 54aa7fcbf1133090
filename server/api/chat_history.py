"""The messages and tools of OpenAI's chat completions, and their translation to a Conversation."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from launcher.text import conversation
from server.api.common.bodies import Many, Refusals, RequestModel
from server.api.common.content import Part, left_out, text_of
from server.api.common.custom_tools import InputFormat, custom_call, custom_tool
from server.api.common.errors import invalid
from server.api.common.parts import Function
from server.api.common.transcript import Transcript


class Tagged(RequestModel):
    """An object whose `type` names the field that holds the rest of it."""

    type: str

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if getattr(self, self.type) is None:
            raise PydanticCustomError("no_body", f"The type {self.type} needs `{self.type}`")
        return self


class FunctionCall(RequestModel):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def translate(self, call_id: str) -> conversation.Call:
        if isinstance(self.arguments, str):
            return conversation.Call(call_id, self.name, self.arguments)
        return conversation.Call(call_id, self.name, json.dumps(self.arguments, ensure_ascii=False))


class CustomCall(RequestModel):
    name: str
    input: str = ""

    def translate(self, call_id: str) -> conversation.Call:
        return custom_call(call_id, self.name, self.input)


class ToolCall(Tagged):
    type: Literal["function", "custom"] = "function"
    id: str = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def translate(self) -> conversation.Call:
        call: FunctionCall | CustomCall = getattr(self, self.type)
        return call.translate(self.id)


class ChatMessage(RequestModel):
    """One entry of `messages`, in any role."""

    # A field that is refused, with its description and the values that are harmless.
    refused: ClassVar[Refusals] = {"tools": ("`tools` in a message (use the body's)", [[]])}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[Part] | None = None
    name: str = ""
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    function_call: FunctionCall | None = None  # the legacy form of a call
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    audio: dict[str, Any] | None = None

    def add_to(self, transcript: Transcript) -> None:
        """Translate this message and append it to the transcript."""
        if self.role == "assistant":
            transcript.add(self._assistant_message())
        elif self.role in ("tool", "function"):
            text = text_of(self.content or "")
            transcript.add(
                conversation.Message("tool", text, call_id=self.tool_call_id, name=self.name)
            )
        elif self.content is None:
            raise invalid(f"A {self.role} message needs `content`.", "messages")
        elif self.role == "user":
            transcript.add_user(self.content, name=self.name)
        else:
            transcript.add_system(self.content, name=self.name)

    def _assistant_message(self) -> conversation.Message:
        calls = [call.translate() for call in self.tool_calls]
        if self.function_call and not calls:
            calls.append(self.function_call.translate(""))
        text = text_of(self.content or self.refusal or (left_out("Audio") if self.audio else ""))
        reasoning = self.reasoning_content or self.reasoning
        return conversation.Message("assistant", text, reasoning, tuple(calls), name=self.name)


class Custom(RequestModel):
    """The definition of a custom tool, whose input is raw text."""

    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    format: InputFormat | None = None

    def translate(self) -> conversation.Tool:
        return custom_tool(self.name, self.description, self.format)


class ChatTool(Tagged):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: Custom | None = None

    def translate(self) -> conversation.Tool:
        definition: Function | Custom = getattr(self, self.type)
        return definition.translate()


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[ChatTool]


class ChatToolChoice(Tagged):
    """A `tool_choice` that is an object: one forced tool, or a list of allowed tools."""

    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    def translate(self) -> tuple[conversation.ToolChoice, set[str] | None]:
        """Return the choice, and the names that `allowed_tools` limits it to."""
        choice: Function | Custom | AllowedTools = getattr(self, self.type)
        if isinstance(choice, AllowedTools):
            return choice.mode, {tool.translate().name for tool in choice.tools}
        return conversation.NamedTool(choice.name), None
