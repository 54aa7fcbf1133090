"""OpenAI's chat completions: POST /v1/chat/completions."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from launcher.engine.protocol.request import Token
from launcher.text import conversation
from launcher.text.events import Arguments, CallBegun, CallEnded, Reasoning, Text
from server.allowance import Charge
from server.api.bodies import Many, Object, Refusals
from server.api.choices import ChoicesBody, ChoicesWriter, finite
from server.api.encoding import GrowingList, GrowingText, Json
from server.api.errors import invalid
from server.api.options import Alternatives, ConversationBody
from server.api.parts import Effort, Format, Function, Part, Thinking, text_of
from server.api.writer import Step, Writer, WriterContext


class FunctionCall(Object):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def translate(self) -> conversation.Call:
        given = self.function.arguments
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return conversation.Call(self.id, self.function.name, text)


class Message(Object):
    refused: ClassVar[Refusals] = {"function_call": ("the legacy `function_call`", [])}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    name: str = ""
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""

    def translate(self) -> conversation.Message:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise invalid(f"A {self.role} message needs `content`.", "messages")
        return conversation.Message(
            "system" if self.role == "developer" else self.role,
            text_of(self.content or self.refusal, "messages"),
            self.reasoning_content or self.reasoning,
            tuple(call.translate() for call in self.tool_calls or ()),
            self.tool_call_id,
            self.name,
        )


class Tool(Object):
    type: Literal["function"]
    function: Function


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Format | None = None

    def translate(self) -> conversation.Schema | None:
        inner = self.json_schema.schema_ if self.json_schema else None
        return Format(type=self.type, schema=inner).translate("response_format")


class ChatBody(ChoicesBody, ConversationBody):
    refused: ClassVar[Refusals] = ConversationBody.refused | {
        "functions": ("the legacy `functions` (use `tools`)", [[]]),
        "function_call": ("the legacy `function_call` (use `tools`)", ["auto", "none"]),
        "modalities": ("modalities other than text", [["text"]]),
        "audio": ("audio", []),
        "web_search_options": ("web search", []),
        "best_of": ("best_of", [1]),
        "echo": ("echo in a chat", [False]),
        "documents": ("`documents` (use chat_template_kwargs)", [[]]),
    }
    params: ClassVar[dict[str, str]] = {"output_schema": "response_format"}

    messages: Annotated[Many[Message], Field(min_length=1)]
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    reasoning_effort: str | None = None
    reasoning: Effort | bool | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs `logprobs: true`.", "top_logprobs")
        if not self.add_generation_prompt and not self.continue_final_message:
            message = "`add_generation_prompt: false` needs `continue_final_message: true`."
            raise invalid(message, "add_generation_prompt")
        return self

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def conversation(self) -> conversation.Conversation:
        choice, thinking, reasoning = self.tool_choice, self.thinking, self.reasoning
        thinking = thinking.enabled if isinstance(thinking, Thinking) else thinking
        switches = (thinking, self.enable_thinking, reasoning)
        return conversation.Conversation(
            [message.translate() for message in self.messages],
            [tool.function.translate() for tool in self.tools],
            choice if isinstance(choice, str) else conversation.NamedTool(choice.function.name),
            self.parallel_tool_calls,
            self.response_format.translate() if self.response_format else None,
            next((each for each in switches if isinstance(each, bool)), None),
            (isinstance(reasoning, Effort) and reasoning.effort) or self.reasoning_effort,
            self.continue_final_message,
            self.chat_template_kwargs,
        )

    def writer(self) -> Callable[[WriterContext], Writer]:
        include_usage = self.stream_options.include_usage
        return partial(ChatWriter, include_usage=include_usage, logprobs=self.logprobs)


class ChatWriter(ChoicesWriter):
    prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, context: WriterContext, include_usage: bool, logprobs: bool) -> None:
        super().__init__(context, include_usage, logprobs)
        self._open_call: dict[int, int] = {}
        self._kept: dict[int, _Choice] = {}

    def chunk(self, step: Step) -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if step.first else {}
        calls: dict[int, Json] = {}
        for event in step.events:
            match event:
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text):
                    text = delta.get("reasoning", "") + text
                    delta["reasoning_content"] = delta["reasoning"] = text
                case CallBegun():
                    index = self._open_call[step.choice] = self._open_call.get(step.choice, -1) + 1
                    calls[index] = _call(event, "")
                case Arguments(text):
                    more = {"function": {"arguments": ""}}
                    call = calls.setdefault(self._open_call[step.choice], more)
                    call["function"]["arguments"] += text
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if self._logprobs:
            return {"delta": delta, "logprobs": _logprobs([self._logprob(step.token)])}
        return {"delta": delta, "logprobs": None} if delta or step.finish else None

    def keep(self, step: Step) -> None:
        if step.first:
            self._kept[step.choice] = _Choice(self._charge)
        self._kept[step.choice].add(step)
        if self._logprobs:
            self._kept[step.choice].logprobs.add(self._logprob(step.token))

    def choices(self) -> list[Json]:
        return [{"index": index, **self._kept[index].whole()} for index in sorted(self._kept)]

    def _logprob(self, token: Token) -> Json:
        def entry(number: int, logprob: float | None) -> Json:
            data = list(self._codec.token_bytes(number))
            return {"token": self._label(number), "logprob": finite(logprob), "bytes": data}

        alternatives = [entry(*pair) for pair in token.alternatives]
        return entry(token.id, token.logprob) | {"top_logprobs": alternatives}


class _Choice:
    """One choice of an answer that is not streamed."""

    def __init__(self, charge: Charge) -> None:
        self.logprobs, self._calls = GrowingList(charge), GrowingList(charge)
        self._content, self._reasoning = GrowingText(charge), GrowingText(charge)
        self._charge, self._blank = charge, True

    def add(self, step: Step) -> None:
        self._finish = step.finish
        for event in step.events:
            match event:
                case Text(text):
                    self._content.add(text)
                    self._blank &= not text.strip()
                case Reasoning(text):
                    self._reasoning.add(text)
                case CallBegun():
                    self._begun, self._arguments = event, GrowingText(self._charge)
                case Arguments(text):
                    self._arguments.add(text)
                case CallEnded(complete):
                    if complete:
                        self._calls.add(_call(self._begun, self._arguments))
                    self._arguments.close()

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self._content}
        if self._reasoning.size:
            message["reasoning_content"] = message["reasoning"] = self._reasoning
        if self._calls.size:
            message |= {
                "content": None if self._blank else self._content,
                "tool_calls": self._calls,
            }
        logprobs = _logprobs(self.logprobs) if self.logprobs.size else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish}


def _call(begun: CallBegun, arguments: object) -> Json:
    function = {"name": begun.name, "arguments": arguments}
    return {"id": begun.id, "type": "function", "function": function}


def _logprobs(content: object) -> Json:
    return {"content": content, "refusal": None}
