"""Request bodies. Null means unset, and a field that we do not know is ignored."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from launcher.text import conversation
from server.errors import invalid, unsupported

MAX_CHOICES = 128

# Fields that would change the answer, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, list[Any]]] = {
    "response_format": ("JSON modes or schemas in response_format", [{"type": "text"}]),
    "tool_choice": ("a forced tool in tool_choice", ["auto", "none"]),
    "functions": ("the legacy `functions` (use `tools`)", [[]]),
    "function_call": ("the legacy `function_call` (use `tools`)", ["auto", "none"]),
    "modalities": ("modalities other than text", [["text"]]),
    "audio": ("audio", []),
    "web_search_options": ("web search", []),
    "suffix": ("suffix", [""]),
    "best_of": ("best_of", [1]),
    **{
        name: (f"constrained decoding ({name})", [])
        for name in (
            "guided_json",
            "guided_regex",
            "guided_choice",
            "grammar",
            "structured_outputs",
        )
    },
}

_Stop = Annotated[str, Field(max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Length = Annotated[int, Field(ge=1, le=2**40)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    model: str = ""
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict, max_length=4096)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = Field(default_factory=list)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, (what, harmless) in _UNSUPPORTED.items() if isinstance(data, dict) else ():
            if data.get(name) not in (None, *harmless):
                raise unsupported(what, name)
        return data


class CompletionBody(Body):
    prompt: (
        str
        | Annotated[list[int], Field(fail_fast=True)]
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Annotated[list[int], Field(fail_fast=True)]], Field(fail_fast=True)]
    )
    logprobs: _Alternatives | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise unsupported("logprobs of the prompt (echo with logprobs)", "echo")
        return self


class Part(_Object):
    type: str
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type not in ("text", "refusal"):
            raise unsupported(
                f"images, audio or files (a part of type {self.type[:40]!r})", "messages"
            )
        if self.text is None and self.refusal is None:
            raise invalid("A text part needs `text`.", "messages")
        return self


class FunctionCall(_Object):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def translate(self) -> conversation.Message:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise invalid(f"A {self.role} message needs `content`.", "messages")
        parts = self.content or ""
        text = (
            parts if isinstance(parts, str) else "".join(p.text or p.refusal or "" for p in parts)
        )
        calls = [
            conversation.Call(call.id, call.function.name, _as_text(call.function.arguments))
            for call in self.tool_calls or ()
        ]
        return conversation.Message(
            "system" if self.role == "developer" else self.role,
            text,
            self.reasoning_content or self.reasoning or "",
            calls,
            self.tool_call_id or "",
            self.name or "",
        )


class Function(_Object):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Tool], Field(fail_fast=True)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Alternatives | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs `logprobs: true`.", "top_logprobs")
        return self

    def translate(self) -> conversation.Conversation:
        return conversation.Conversation(
            [message.translate() for message in self.messages],
            [conversation.Tool(**dict(tool.function)) for tool in self.tools],
            self.tool_choice,
            self.parallel_tool_calls,
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
        )


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        return kind.model_validate(from_json(data, allow_inf_nan=False, cache_strings=False))
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
        fault = max(faults, key=lambda each: len(each["loc"]))  # the union branch that got furthest
        path = [str(part)[:40] for part in fault["loc"] if str(part).replace("_", "").isalnum()]
        where = ".".join(part for part in path if part not in ("str", "int")) or "The body"
        raise invalid(f"{where}: {fault['msg']}.", path[0] if path else None) from None
    except ValueError as error:
        raise invalid(f"The body is not valid JSON in UTF-8: {error}.") from None


def _as_text(arguments: str | dict[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
