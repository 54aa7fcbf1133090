"""OpenAI's chat completions: POST /v1/chat/completions."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from launcher.engine.protocol.request import Token
from launcher.text import conversation
from launcher.text.parsing.events import (
    Arguments,
    CallBegun,
    CallEnded,
    Event,
    Finish,
    Reasoning,
    Text,
)
from server.api.chat_history import ChatMessage, ChatTool, ChatToolChoice
from server.api.common.bodies import Many, Refusals, RequestModel
from server.api.common.choices import ChoicesBody, ChoicesWriter, finite
from server.api.common.custom_tools import RawInput
from server.api.common.encoding import GrowingList, GrowingText, Json
from server.api.common.errors import invalid
from server.api.common.options import Alternatives, ConversationBody
from server.api.common.parts import Effort, OutputFormat, Thinking, with_verbosity
from server.api.common.toolset import Toolset
from server.api.common.transcript import Transcript
from server.api.common.writer import Delta, Writer, WriterContext
from server.http.request_memory import Reservation


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputFormat | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp takes it

    def translate(self) -> conversation.Schema | None:
        if self.schema_ and self.type != "text" and not self.json_schema:
            return self.schema_
        inner = self.json_schema.schema_ if self.json_schema else None
        return OutputFormat(type=self.type, schema=inner).translate("response_format")


class ChatBody(ChoicesBody, ConversationBody):
    refused: ClassVar[Refusals] = ConversationBody.refused | {
        "functions": ("the legacy `functions` (use `tools`)", [[]]),
        "function_call": ("the legacy `function_call` (use `tools`)", ["auto", "none"]),
        "modalities": ("modalities other than text", [["text"]]),
        "audio": ("audio", []),
        "web_search_options": ("web search", []),
        "moderation": ("moderation", []),
    }
    params: ClassVar[dict[str, str]] = {"output_schema": "response_format"}

    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    tools: Many[ChatTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    verbosity: str | None = None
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
        transcript = Transcript("messages")
        for message in self.messages:
            message.add_to(transcript)
        toolset = Toolset()
        for tool in self.tools:
            toolset.offer(tool.translate())
        if isinstance(self.tool_choice, ChatToolChoice):
            choice, allowed = self.tool_choice.translate()
        else:
            choice, allowed = self.tool_choice, None
        reasoning = self.reasoning
        thinking = self.thinking.enabled if isinstance(self.thinking, Thinking) else self.thinking
        switches = (thinking, self.enable_thinking, reasoning)
        return conversation.Conversation(
            with_verbosity(transcript.finish(self.continue_final_message), self.verbosity),
            toolset.tools(choice, allowed),
            choice,
            self.parallel_tool_calls,
            self.response_format.translate() if self.response_format else None,
            next((each for each in switches if isinstance(each, bool)), None),
            (isinstance(reasoning, Effort) and reasoning.effort) or self.reasoning_effort,
            self.continue_final_message,
            self.chat_template_kwargs,
        )

    def writer(self) -> Callable[[WriterContext], Writer]:
        return partial(
            ChatWriter,
            include_usage=self.stream_options.include_usage,
            logprobs=self.logprobs,
            custom_tools=frozenset(
                tool.translate().name for tool in self.tools if tool.type == "custom"
            ),
        )


class ChatWriter(ChoicesWriter):
    prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(
        self,
        context: WriterContext,
        include_usage: bool,
        logprobs: bool,
        custom_tools: frozenset[str],
    ) -> None:
        super().__init__(context, include_usage, logprobs)
        self._custom_tools = custom_tools
        self._custom_calls: dict[int, _CustomCall] = {}  # the one that is open, by choice
        self._ended_calls: list[_CustomCall] = []
        self._open_call: dict[int, int] = {}
        self._kept: dict[int, _Choice] = {}

    def stream(self, step: Delta) -> Iterator[bytes]:
        yield from super().stream(step)
        self._free_ended_calls()

    def chunk(self, step: Delta) -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if step.first else {}
        calls: dict[int, Json] = {}
        for event in self._with_whole_custom_calls(step):
            match event:
                case _CustomCall():
                    calls[self._next_call(step.choice)] = event.as_json()
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text):
                    text = delta.get("reasoning", "") + text
                    delta["reasoning_content"] = delta["reasoning"] = text
                case CallBegun():
                    calls[self._next_call(step.choice)] = _call(event, "")
                case Arguments(text):
                    more = {"function": {"arguments": ""}}
                    call = calls.setdefault(self._open_call[step.choice], more)
                    call["function"]["arguments"] += text
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if self._logprobs:
            return {"delta": delta, "logprobs": _logprobs([self._logprob(step.token)])}
        return {"delta": delta, "logprobs": None} if delta or step.finish else None

    def keep(self, step: Delta) -> None:
        if step.first:
            self._kept[step.choice] = _Choice(self._charge)
        self._kept[step.choice].add(self._with_whole_custom_calls(step), step.finish)
        self._free_ended_calls()
        if self._logprobs:
            self._kept[step.choice].logprobs.add(self._logprob(step.token))

    def choices(self) -> list[Json]:
        return [{"index": index, **self._kept[index].whole()} for index in sorted(self._kept)]

    def _next_call(self, choice: int) -> int:
        self._open_call[choice] = self._open_call.get(choice, -1) + 1
        return self._open_call[choice]

    def _with_whole_custom_calls(self, step: Delta) -> Iterator["Event | _CustomCall"]:
        """Hold a custom call back until it is complete: a client could run half of a raw text."""
        for event in step.events:
            call = self._custom_calls.get(step.choice)
            if isinstance(event, CallBegun) and event.name in self._custom_tools:
                self._custom_calls[step.choice] = _CustomCall(event, self._charge)
            elif call and isinstance(event, Arguments):
                call.text.add(call.raw_input.add(event.text))
            elif call and isinstance(event, CallEnded):
                call.text.add(call.raw_input.finish(event.complete))
                self._ended_calls.append(self._custom_calls.pop(step.choice))
                if event.complete:
                    yield call
            else:
                yield event

    def _free_ended_calls(self) -> None:
        while self._ended_calls:
            self._ended_calls.pop().text.close()

    def _logprob(self, token: Token) -> Json:
        def entry(number: int, logprob: float | None) -> Json:
            data = list(self._codec.token_bytes(number))
            return {"token": self._label(number), "logprob": finite(logprob), "bytes": data}

        alternatives = [entry(*pair) for pair in token.alternatives]
        return entry(token.id, token.logprob) | {"top_logprobs": alternatives}


class _CustomCall:
    def __init__(self, begun: CallBegun, charge: Reservation) -> None:
        self.raw_input = RawInput(charge)
        self.text = GrowingText(charge)
        self._begun = begun

    def as_json(self) -> Json:
        custom = {"name": self._begun.name, "input": self.text}
        return {"id": self._begun.id, "type": "custom", "custom": custom}


class _Choice:
    """One choice of an answer that is not streamed."""

    def __init__(self, charge: Reservation) -> None:
        self.logprobs, self._calls = GrowingList(charge), GrowingList(charge)
        self._content, self._reasoning = GrowingText(charge), GrowingText(charge)
        self._charge, self._blank = charge, True

    def add(self, events: Iterable[Event | _CustomCall], finish: Finish | None) -> None:
        self._finish = finish
        for event in events:
            match event:
                case _CustomCall():
                    self._calls.add(event.as_json())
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
