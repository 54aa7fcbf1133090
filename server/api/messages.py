"""Anthropic's messages: POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from launcher.text import conversation
from launcher.text.parsing.events import CallBegun
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt
from server.api.common.bodies import Many, Refusals, RequestModel
from server.api.common.content import Part
from server.api.common.content_blocks import BlockWriter, Kind
from server.api.common.encoding import GrowingJson, GrowingText, Json
from server.api.common.errors import ApiError, invalid
from server.api.common.options import ConversationBody, chat_fields
from server.api.common.parts import OutputFormat, Thinking
from server.api.common.toolset import only_hosted
from server.api.common.transcript import turn_starts, without_old_reasoning
from server.api.common.writer import Usage, Writer, WriterContext
from server.api.message_history import AnthropicHistory, AnthropicMessage, AnthropicTool
from server.api.tokenizer import QueryBody

_SIGNATURE = "unsigned"  # nothing checks it, but clients drop reasoning that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self) -> conversation.ToolChoice:
        if self.type == "tool":
            return conversation.NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class OutputConfig(RequestModel):
    refused: ClassVar[Refusals] = {"task_budget": ("`output_config.task_budget`", [])}

    effort: str | None = None
    format: OutputFormat | None = None


class Keep(RequestModel):
    """How many recent turns keep their reasoning in a `clear_thinking` edit."""

    type: str = "thinking_turns"
    value: Annotated[int, Field(ge=0)] = 1


class ContextEdit(RequestModel):
    """One entry of `context_management.edits`. Only `clear_thinking` is supported."""

    type: str
    keep: Literal["all"] | Keep = Field(default_factory=Keep)

    def apply(self, messages: list[conversation.Message]) -> list[conversation.Message]:
        """Return the messages without the reasoning of older turns."""
        if not self.type.startswith("clear_thinking"):
            # Claude Code looks for these words.
            message = f"mlx-launcher does not support the `{self.type[:40]}` context management"
            message += " strategy. Leave it out."
            raise ApiError(400, "unsupported", message, "context_management")
        if self.keep == "all" or self.keep.type == "all":
            return messages
        starts = turn_starts(messages)
        newest_turn = messages[starts[-1] if starts else 0 :]
        is_unanswered = all(message.role != "assistant" for message in newest_turn)
        return without_old_reasoning(messages, self.keep.value + is_unanswered)


class ContextManagement(RequestModel):
    edits: Many[ContextEdit] = Field(default_factory=list, max_length=16)


class MessagesBody(ConversationBody):
    """The request body of POST /v1/messages."""

    refused: ClassVar[Refusals] = {
        **ConversationBody.refused,
        **chat_fields(
            enable_thinking="thinking",
            reasoning_effort="output_config.effort",
            response_format="output_config.format",
        ),
        "compaction": ("compaction on its side", []),
        "container": ("containers", []),
        "mcp_servers": ("MCP servers on its side", [[]]),
        "resumption": ("resumption", [{"type": "enabled"}, {"type": "disabled"}]),
        "thread": ("threads (it stores nothing, so send the whole history)", []),
    }
    params: ClassVar[dict[str, str]] = {"output_schema": "output_config"}

    messages: Annotated[Many[AnthropicMessage], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=0, le=2**40)] | None = None  # 0 only fills the cache
    system: str | Many[Part] = ""
    tools: Many[AnthropicTool] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    context_management: ContextManagement = Field(default_factory=ContextManagement)

    @property
    def thinking_budget(self) -> int | None:
        if self.thinking and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return super().thinking_budget

    def contents(self) -> list[object]:
        return [self.system, *(message.content for message in self.messages)]

    def conversation(self) -> conversation.Conversation:
        """Translate the body. A last message that is the assistant's text is continued."""
        history = AnthropicHistory(self.system, self.messages, self.tools)
        continue_last = self.messages[-1].role == "assistant" and history.transcript.ends_with_text
        messages = history.transcript.finish(continue_last)
        for edit in self.context_management.edits:
            messages = edit.apply(messages)
        for tool in self.tools:
            if tool.type != "custom" and tool.name and tool.name == self.tool_choice.name:
                raise only_hosted(tool.type, "tool_choice")
        choice = self.tool_choice.translate()
        output_format = self.output_config.format or self.output_format
        return conversation.Conversation(
            messages,
            history.toolset.tools(choice),
            choice,
            not self.tool_choice.disable_parallel_tool_use,
            output_format.translate("output_config.format") if output_format else None,
            self.thinking.enabled if self.thinking else None,
            history.effort or self.output_config.effort,
            continue_last,
            self.chat_template_kwargs,
        )

    def writer(self) -> Callable[[WriterContext], Writer]:
        return MessagesWriter


class CountBody(MessagesBody, QueryBody):
    """The request body of POST /v1/messages/count_tokens."""

    def answer(self, processor: Processor, max_model_len: int) -> Json:
        try:
            return {"input_tokens": processor.count_chat(self.conversation())}
        except BadPrompt as error:
            raise invalid(str(error), self.param(error.field)) from None


class MessagesWriter(BlockWriter):
    """Writes a response in Anthropic's format, as events or as one message."""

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
        self._text = (GrowingJson if call else GrowingText)(self._context.reservation)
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

    def response(self, usage: Usage) -> Json:
        return self._head | {"content": self._blocks, **self._stop(), **_totals(usage)}

    def begin(self, usage: Usage) -> Iterator[bytes]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        empty["usage"] = _usage(usage)
        return self.events([{"type": "message_start", "message": self._head | empty}])

    def keep_alive(self) -> Iterator[bytes]:
        return self.events([{"type": "ping"}])

    def end(self, usage: Usage) -> Iterator[bytes]:
        delta = {"type": "message_delta", "delta": self._stop(), **_totals(usage)}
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
        """Return the fields that say why the completion ended."""
        matched = self._end.stop if self._end.reason == "stop" else None
        reason = "stop_sequence" if matched else _STOP_REASONS[self._end.reason]
        if self._context_full:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": matched}


def error_body(error: ApiError) -> Json:
    """Return an error's JSON in Anthropic's shape."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}


def _totals(usage: Usage) -> Json:
    return {"usage": _usage(usage), "timings": usage.timings}


def _usage(usage: Usage) -> Json:
    """Return the token counts in Anthropic's shape, where `input_tokens` excludes cached ones."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
    }
