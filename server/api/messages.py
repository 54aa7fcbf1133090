"""Anthropic's messages: POST /v1/messages and /v1/messages/count_tokens."""

import json
import secrets
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from launcher.text import conversation
from launcher.text.codec import Codec
from launcher.text.events import CallBegun
from launcher.text.prompt import BadPrompt
from server.api.blocks import BlockWriter, Kind
from server.api.bodies import Many, Object, Refusals
from server.api.encoding import GrowingJson, GrowingText, Json
from server.api.errors import ApiError, invalid
from server.api.options import ConversationBody
from server.api.parts import Format, Part, Thinking, text_of
from server.api.tokenizer import QueryBody
from server.api.writer import Usage, Writer, WriterContext

_BETWEEN = "\n\n"
_SIGNATURE = "unsigned"  # nothing checks it, but clients drop reasoning that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Many[Part] = ""
    is_error: bool = False

    def call(self) -> conversation.Call:
        return conversation.Call(self.id, self.name, json.dumps(self.input, ensure_ascii=False))

    def result(self) -> conversation.Message:
        text = "Error: " * self.is_error + text_of(self.content, "messages", _BETWEEN)
        return conversation.Message("tool", text, call_id=self.tool_use_id)


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]

    def translate(self) -> Iterator[conversation.Message]:
        if isinstance(self.content, str):
            yield conversation.Message(self.role, self.content)
        elif self.role == "assistant":
            apart = ("thinking", "redacted_thinking", "tool_use")
            yield conversation.Message(
                "assistant",
                text_of([each for each in self.content if each.type not in apart], "messages"),
                "".join(each.thinking for each in self.content),
                tuple(each.call() for each in self.content if each.type == "tool_use"),
            )
        else:
            for results, run in groupby(self.content, lambda each: each.type == "tool_result"):
                if results:
                    yield from map(Block.result, run)
                else:
                    yield conversation.Message(self.role, text_of(list(run), "messages", _BETWEEN))


class Tool(Object):
    type: str = "custom"  # any other is a tool that only Anthropic's models know
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def translate(self) -> conversation.Tool:
        if not self.name:
            raise invalid("A tool needs a `name`.", "tools")
        return conversation.Tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self) -> conversation.ToolChoice:
        if self.type == "tool":
            return conversation.NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class OutputConfig(Object):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(ConversationBody):
    refused: ClassVar[Refusals] = ConversationBody.refused | {
        "mcp_servers": ("MCP servers on its side", [[]]),
        "container": ("containers", []),
    }
    params: ClassVar[dict[str, str]] = {"output_schema": "output_config"}

    messages: Annotated[Many[Message], Field(min_length=1)]
    system: str | Many[Part] = ""
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None  # the earlier name of output_config.format

    def conversation(self) -> conversation.Conversation:
        system = text_of(self.system, "system", _BETWEEN)
        messages = [conversation.Message("system", system)] if system else []
        messages += [each for message in self.messages for each in message.translate()]
        form = self.output_config.format or self.output_format
        return conversation.Conversation(
            messages,
            [tool.translate() for tool in self.tools if tool.type == "custom"],
            self.tool_choice.translate(),
            not self.tool_choice.disable_parallel_tool_use,
            form.translate("output_config.format") if form else None,
            self.thinking.enabled if self.thinking else None,
            self.output_config.effort,
            self.messages[-1].role == "assistant" and not messages[-1].calls,
            self.chat_template_kwargs,
        )

    def writer(self) -> Callable[[WriterContext], Writer]:
        return MessagesWriter


class CountBody(MessagesBody, QueryBody):
    def answer(self, codec: Codec, context: int) -> Json:
        try:
            return {"input_tokens": codec.count_chat(self.conversation())}
        except BadPrompt as error:
            raise invalid(str(error), self.param(error.field)) from None


class MessagesWriter(BlockWriter):
    def __init__(self, context: WriterContext) -> None:
        super().__init__(context)
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": context.model,
        }

    def open(self, kind: Kind, call: CallBegun | None) -> Iterator[Json]:
        self._call = call
        self._text = (GrowingJson if call else GrowingText)(self._context.charge)
        block = self._block(kind, {} if call else "")
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self._context.stream:
            self._text.add(text)
        name, key = _DELTAS[kind]
        delta = {"type": name, key: text}
        yield {"type": "content_block_delta", "index": self._index, "delta": delta}

    def close(self, kind: Kind, complete: bool) -> Iterator[Json]:
        if not self._context.stream and (complete or kind != "call"):
            self._blocks.add(self._block(kind, self._text if self._text.size else {}))
        self._text.close()
        if kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        yield {"type": "content_block_stop", "index": self._index}

    def whole(self, usage: Usage) -> Json:
        return self._head | {"content": self._blocks, **self._stop(), "usage": _usage(usage)}

    def begin(self, usage: Usage) -> Iterator[bytes]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        empty["usage"] = _usage(usage)
        return self.events([{"type": "message_start", "message": self._head | empty}])

    def keep_alive(self) -> Iterator[bytes]:
        return self.events([{"type": "ping"}])

    def end(self, usage: Usage) -> Iterator[bytes]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)}
        return self.events([delta, {"type": "message_stop"}])

    def fail(self, error: ApiError) -> Iterator[bytes]:
        return self.events([error_body(error)])

    def _block(self, kind: Kind, value: object) -> Json:
        if call := self._call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": value}
        if kind == "reasoning":
            return {"type": "thinking", "thinking": value, "signature": _SIGNATURE if value else ""}
        return {"type": "text", "text": value}

    def _stop(self) -> Json:
        matched = self._end.stop if self._end.reason == "stop" else None
        reason = "stop_sequence" if matched else _STOP_REASONS[self._end.reason]
        return {"stop_reason": reason, "stop_sequence": matched}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}


def _usage(usage: Usage) -> Json:
    """Anthropic counts the cached tokens beside the input's, not among them."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.answer,
    }
