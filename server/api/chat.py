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
    """The `response_format` field."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputFormat | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp takes it

    def translate(self) -> conversation.Schema | None:
        """Return the schema that the completion must fit, or None for free text."""
        if self.schema_ and self.type != "text" and not self.json_schema:
            return self.schema_
        inner = self.json_schema.schema_ if self.json_schema else None
        return OutputFormat(type=self.type, schema=inner).translate("response_format")


class ChatBody(ChoicesBody, ConversationBody):
    """The request body of a chat completion."""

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

    @property
    def thinking_budget(self) -> int | None:
        if isinstance(self.thinking, Thinking) and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return super().thinking_budget

    def contents(self) -> list[object]:
        return [message.content for message in self.messages]

    def conversation(self) -> conversation.Conversation:
        """Translate the body. Clients have three switches for thinking, and the first set wins."""
        transcript = Transcript("messages")
        for message in self.messages:
            message.add_to(transcript)
        toolset = Toolset()
        for tool in self.tools:
            toolset.offer(tool.translate())
        if isinstance(self.tool_choice, ChatToolChoice):
            choice, allowed = self.tool_choice.translate()
        else:
            choice = self.tool_choice
            allowed = None
        reasoning = self.reasoning
        thinking = self.thinking.enabled if isinstance(self.thinking, Thinking) else self.thinking
        switches = (thinking, self.enable_thinking, reasoning)
        return conversation.Conversation(
            with_verbosity(transcript.finish(self.continue_final_message), self.verbosity),
            toolset.tools(choice, allowed),
            choice,
            self.parallel_tool_calls,
            self.response_format.translate() if self.response_format else None,
            next((switch for switch in switches if isinstance(switch, bool)), None),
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
    """Writes a chat completion, as chunks or as one response."""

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
        self._custom_calls: dict[int, _CustomCall] = {}  # each choice's open custom call
        self._ended_calls: list[_CustomCall] = []
        self._call_index: dict[int, int] = {}  # of each choice's latest call
        self._choices: dict[int, _Choice] = {}

    def stream(self, delta: Delta) -> Iterator[bytes]:
        yield from super().stream(delta)
        self._free_ended_calls()

    def chunk(self, delta: Delta) -> Json | None:
        changes: Json = {"role": "assistant", "content": ""} if delta.first else {}
        calls: dict[int, Json] = {}
        for event in self._with_buffered_custom_calls(delta):
            match event:
                case _CustomCall():
                    calls[self._next_call(delta.choice)] = event.as_json()
                case Text(text):
                    changes["content"] = changes.get("content", "") + text
                case Reasoning(text):
                    text = changes.get("reasoning", "") + text
                    changes["reasoning_content"] = changes["reasoning"] = text
                case CallBegun():
                    calls[self._next_call(delta.choice)] = _call(event, "")
                case Arguments(text):
                    continuation = {"function": {"arguments": ""}}
                    call = calls.setdefault(self._call_index[delta.choice], continuation)
                    call["function"]["arguments"] += text
        if calls:
            changes["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if self._logprobs:
            return {"delta": changes, "logprobs": _logprobs([self._logprob(delta.token)])}
        return {"delta": changes, "logprobs": None} if changes or delta.finish else None

    def accumulate(self, delta: Delta) -> None:
        if delta.first:
            self._choices[delta.choice] = _Choice(self._reservation)
        self._choices[delta.choice].add(self._with_buffered_custom_calls(delta), delta.finish)
        self._free_ended_calls()
        if self._logprobs:
            self._choices[delta.choice].logprobs.add(self._logprob(delta.token))

    def choices(self) -> list[Json]:
        return [
            {"index": index, **self._choices[index].as_json()} for index in sorted(self._choices)
        ]

    def _next_call(self, choice: int) -> int:
        """Return the index in `tool_calls` for a choice's next call."""
        self._call_index[choice] = self._call_index.get(choice, -1) + 1
        return self._call_index[choice]

    def _with_buffered_custom_calls(self, delta: Delta) -> Iterator["Event | _CustomCall"]:
        """Yield the events, with each custom tool's call as one item once it is complete.

        A custom call's input is raw text. Half of it looks valid, and a client could run it.
        """
        for event in delta.events:
            call = self._custom_calls.get(delta.choice)
            if isinstance(event, CallBegun) and event.name in self._custom_tools:
                self._custom_calls[delta.choice] = _CustomCall(event, self._reservation)
            elif call and isinstance(event, Arguments):
                call.text.add(call.raw_input.add(event.text))
            elif call and isinstance(event, CallEnded):
                call.text.add(call.raw_input.finish(event.complete))
                self._ended_calls.append(self._custom_calls.pop(delta.choice))
                if event.complete:
                    yield call
            else:
                yield event

    def _free_ended_calls(self) -> None:
        """Release the memory of the custom calls that have been written out."""
        while self._ended_calls:
            self._ended_calls.pop().text.close()

    def _logprob(self, token: Token) -> Json:
        """Return a token's entry in `logprobs.content`."""

        def entry(token_id: int, logprob: float | None) -> Json:
            data = list(self._processor.token_bytes(token_id))
            return {"token": self._label(token_id), "logprob": finite(logprob), "bytes": data}

        alternatives = [entry(*pair) for pair in token.alternatives]
        return entry(token.id, token.logprob) | {"top_logprobs": alternatives}


class _CustomCall:
    """A call of a custom tool, whose raw input is collected in `text`."""

    def __init__(self, begun: CallBegun, reservation: Reservation) -> None:
        self.raw_input = RawInput(reservation)
        self.text = GrowingText(reservation)
        self._begun = begun

    def as_json(self) -> Json:
        custom = {"name": self._begun.name, "input": self.text}
        return {"id": self._begun.id, "type": "custom", "custom": custom}


class _Choice:
    """Collects one choice of a non-streaming response."""

    def __init__(self, reservation: Reservation) -> None:
        self.logprobs = GrowingList(reservation)
        self._calls = GrowingList(reservation)
        self._content = GrowingText(reservation)
        self._reasoning = GrowingText(reservation)
        self._reservation = reservation
        self._is_blank = True

    def add(self, events: Iterable[Event | _CustomCall], finish: Finish | None) -> None:
        """Add one token's events. A call is kept only once it is complete."""
        self._finish = finish
        for event in events:
            match event:
                case _CustomCall():
                    self._calls.add(event.as_json())
                case Text(text):
                    self._content.add(text)
                    self._is_blank &= not text.strip()
                case Reasoning(text):
                    self._reasoning.add(text)
                case CallBegun():
                    self._begun = event
                    self._arguments = GrowingText(self._reservation)
                case Arguments(text):
                    self._arguments.add(text)
                case CallEnded(complete):
                    if complete:
                        self._calls.add(_call(self._begun, self._arguments))
                    self._arguments.close()

    def as_json(self) -> Json:
        message: Json = {"role": "assistant", "content": self._content}
        if self._reasoning.size:
            message["reasoning_content"] = message["reasoning"] = self._reasoning
        if self._calls.size:
            message |= {
                "content": None if self._is_blank else self._content,
                "tool_calls": self._calls,
            }
        logprobs = _logprobs(self.logprobs) if self.logprobs.size else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish}


def _call(begun: CallBegun, arguments: object) -> Json:
    function = {"name": begun.name, "arguments": arguments}
    return {"id": begun.id, "type": "function", "function": function}


def _logprobs(content: object) -> Json:
    return {"content": content, "refusal": None}
