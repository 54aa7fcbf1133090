"""OpenAI's responses: POST /v1/responses. Nothing is stored, so each request has its history."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from launcher.text.conversation import Conversation, NamedTool, ToolChoice
from launcher.text.parsing.events import CallBegun
from launcher.text.processor import Processor
from launcher.text.prompt import Prompt
from server.api.common.bodies import Many, Refusals, RequestModel
from server.api.common.content_blocks import BlockWriter, Kind
from server.api.common.custom_tools import RawInput
from server.api.common.encoding import GrowingJson, GrowingText, Json, Raw
from server.api.common.errors import ApiError
from server.api.common.options import ConversationBody, chat_fields
from server.api.common.parts import Effort, with_verbosity
from server.api.common.toolset import only_hosted
from server.api.common.transcript import without_old_reasoning
from server.api.common.truncation import encode_truncated
from server.api.common.writer import Usage, Writer, WriterContext
from server.api.response_history import (
    NOT_STORED,
    Callee,
    Item,
    ResponsesHistory,
    ResponsesTool,
    TextOptions,
    ToolReference,
)

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("temperature", "top_p", "truncation"),
}
# By the kind of a block or the type of a tool: the prefix of its item's id, and of its events.
_ID_PREFIXES = {
    "text": "msg",
    "reasoning": "rs",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_EVENTS = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ChosenTools(ToolReference):
    """One tool that must be called, or with the type `allowed_tools`, several that may be."""

    mode: Literal["auto", "required"] = "auto"
    tools: Many[ToolReference] = Field(default_factory=list)


class ReasoningOptions(Effort):
    refused: ClassVar[Refusals] = {"mode": ("`reasoning.mode`", ["standard"])}

    context: str = "auto"


class CacheOptions(RequestModel):
    prewarm: bool = False  # the request only fills the prompt cache


def _lacks_logprobs(include: object) -> bool:
    return not isinstance(include, list) or "message.output_text.logprobs" not in include


class ResponseBody(ConversationBody):
    """The request body of POST /v1/responses."""

    refused: ClassVar[Refusals] = {
        **ConversationBody.refused,
        **chat_fields(
            enable_thinking="reasoning.effort",
            reasoning_effort="reasoning.effort",
            response_format="text.format",
        ),
        "previous_response_id": (f"previous_response_id {NOT_STORED}", [""]),
        "conversation": (f"stored conversations {NOT_STORED}", []),
        "prompt": (f"stored prompts {NOT_STORED}", []),
        "background": ("responses in the background", [False]),
        "context_management": ("compaction on its side (`context_management`)", [[]]),
        "include": ("log-probabilities here (use /v1/chat/completions)", [_lacks_logprobs]),
        "moderation": ("moderation", []),
    }
    params: ClassVar[dict[str, str]] = {"messages": "input", "output_schema": "text.format"}

    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    tools: Many[ResponsesTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = Field(default_factory=CacheOptions)
    metadata: dict[str, Any] | None = None

    def completion_limit(self, processor: Processor) -> int | None:
        return 0 if self.prompt_cache_options.prewarm else super().completion_limit(processor)

    def prompts(self, processor: Processor, max_model_len: int) -> list[Prompt]:
        if self.truncation == "auto":
            return [
                encode_truncated(
                    self.conversation(), processor, max_model_len, self.completion_limit(processor)
                )
            ]
        return super().prompts(processor, max_model_len)

    def contents(self) -> list[object]:
        items = () if isinstance(self.input, str) else self.input
        return [[item.content, item.output] for item in items]

    def conversation(self) -> Conversation:
        """Translate the body. An option that the history updates overrides the body's."""
        history = self._history
        messages = with_verbosity(history.transcript.finish(), self.text.verbosity)
        if self.reasoning.context == "current_turn":
            messages = without_old_reasoning(messages, kept_turns=1)
        choice, allowed = self._choice()
        output_format = history.format or self.text.format
        return Conversation(
            messages,
            history.toolset.tools(choice, allowed),
            choice,
            self.parallel_tool_calls,
            output_format.translate("text.format") if output_format else None,
            effort=history.effort or self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )

    def writer(self) -> Callable[[WriterContext], Writer]:
        """Return the writer's factory, with the request's fields that a response repeats."""
        choice = self.tool_choice
        echo = {name: getattr(self, name) for name in sorted(_ECHOED)}
        echo["tools"] = [tool.model_dump(exclude_unset=True) for tool in self.tools]
        echo["tool_choice"] = (
            choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True)
        )
        callees = self._history.callees.items()
        return partial(
            ResponseWriter,
            echo={key: Raw.of(value) for key, value in echo.items()},
            callees={name: callee for name, callee in callees if callee != _plain_function(name)},
        )

    @cached_property
    def _history(self) -> ResponsesHistory:
        if isinstance(self.input, str):
            items = [Item(role="user", content=self.input)]
        else:
            items = self.input
        return ResponsesHistory(self.instructions or "", items, self.tools)

    def _choice(self) -> tuple[ToolChoice, set[str] | None]:
        """Return the choice, and the names that `allowed_tools` limits it to."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice, None
        references = choice.tools if choice.type == "allowed_tools" else [choice]
        distinct = {(ref.type, ref.name, ref.namespace): ref for ref in references}
        names = {name for ref in distinct.values() for name in self._history.names_of(ref)}
        if references and not names:
            raise only_hosted(references[0].type, "tool_choice")
        if choice.type == "allowed_tools":
            return choice.mode, names
        return NamedTool(choice.shown_name), None


class ResponseWriter(BlockWriter):
    """Writes a response, with one output item for each block.

    `echo` has the request's fields to repeat. `callees` has the client's view of each tool that is
    not a plain function.
    """

    def __init__(self, context: WriterContext, echo: Json, callees: dict[str, Callee]) -> None:
        super().__init__(context)
        self._callees = callees
        self._sequence_numbers = count()
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "store": False,
            **echo,
            **{"output": [], "error": None, "incomplete_details": None, "usage": None},
        }

    def open(self, kind: Kind, call: CallBegun | None) -> Iterator[Json]:
        """Begin a block's output item, and yield its opening events."""
        callee = call and self._callees.get(call.name, _plain_function(call.name))
        self._type = callee.type if callee else kind
        reservation = self._context.reservation
        self._text = (
            GrowingJson(reservation) if self._type == "tool_search" else GrowingText(reservation)
        )
        self._raw_input = RawInput(reservation) if self._type == "custom" else None
        self._item: Json = {"id": f"{_ID_PREFIXES[self._type]}_{secrets.token_hex(12)}"}
        if call and callee:
            self._item |= _empty_call(callee) | {"call_id": call.id}
        elif kind == "text":
            self._item |= {"type": "message", "role": "assistant", "content": []}
        else:
            self._item |= {"type": "reasoning", "summary": [], "content": []}
        yield self._item_event("added", self._item | {"status": "in_progress"})
        if not call:
            yield self._part_event(kind, "content_part.added", part=_part(kind, ""))

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        return self._delta(kind, self._raw_input.add(text) if self._raw_input else text)

    def close(self, kind: Kind, complete: bool) -> Iterator[Json]:
        """Finish a block's output item, and yield its closing events."""
        item = self._item | {"status": "completed" if complete else "incomplete"}
        if kind != "call":
            item["content"] = [_part(kind, self._text)]
            yield self._part_event(kind, f"{_EVENTS[kind]}.done", text=self._text)
            yield self._part_event(kind, "content_part.done", part=item["content"][0])
        elif self._raw_input:
            yield from self._delta(kind, self._raw_input.finish(complete))
            if complete:  # half of a raw text looks whole, and a client would run it
                item["input"] = self._text
                yield self._part_event(kind, f"{_EVENTS['custom']}.done", input=self._text)
        elif self._type == "function":
            item["arguments"] = self._text
            if complete:
                done = {"arguments": self._text, "name": item["name"]}
                yield self._part_event(kind, f"{_EVENTS['function']}.done", **done)
        elif complete and self._text.size:
            item["arguments"] = self._text
        yield self._item_event("done", item)
        if complete or kind != "call" or self._context.stream:
            self._blocks.add(item)
        self._text.close()

    def _delta(self, kind: Kind, text: str) -> Iterator[Json]:
        self._text.add(text)
        if text and self._type in _EVENTS:
            yield self._part_event(kind, f"{_EVENTS[self._type]}.delta", delta=text)

    def response(self, usage: Usage) -> Json:
        ending: Json = {"status": "completed"}
        if self._end.reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        totals = {"usage": _usage(usage), "timings": usage.timings}
        return self._head | ending | {"output": self._blocks} | totals

    def begin(self, usage: Usage) -> Iterator[bytes]:
        yield from self._announce("created", self._head | {"status": "in_progress"})
        yield from self.keep_alive()

    def keep_alive(self) -> Iterable[bytes]:
        """Send a real event until the first block begins, and a comment after that.

        Prefill can take long, and an SSE comment does not reset every client's idle timer.
        """
        if self._index >= 0:
            return super().keep_alive()
        return self._announce("in_progress", self._head | {"status": "in_progress"})

    def end(self, usage: Usage) -> Iterator[bytes]:
        response = self.response(usage)
        return self._announce(response["status"], response)

    def fail(self, error: ApiError) -> Iterator[bytes]:
        code = "server_error" if error.status >= 500 else error.code
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._announce("failed", self._head | failure)

    def events(self, bodies: Iterable[Json]) -> Iterator[bytes]:
        return super().events(
            body | {"sequence_number": next(self._sequence_numbers)} for body in bodies
        )

    def _announce(self, name: str, response: Json) -> Iterator[bytes]:
        """Encode an event that carries the whole response object."""
        return self.events([{"type": f"response.{name}", "response": response}])

    def _item_event(self, name: str, item: Json) -> Json:
        return {"type": f"response.output_item.{name}", "output_index": self._index, "item": item}

    def _part_event(self, kind: Kind, name: str, /, **fields: object) -> Json:
        place: Json = {"item_id": self._item["id"], "output_index": self._index}
        if kind != "call":
            place["content_index"] = 0
        if name.startswith("output_text"):
            place["logprobs"] = []
        return {"type": f"response.{name}", **place, **fields}


def _plain_function(name: str) -> Callee:
    return Callee("function", "", name)


def _empty_call(callee: Callee) -> Json:
    if callee.type == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": {}}
    names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.type == "custom":
        return {"type": "custom_tool_call", **names, "input": ""}
    return {"type": "function_call", **names, "arguments": ""}


def _part(kind: Kind, text: object) -> Json:
    return {"type": _EVENTS[kind], "text": text} | ({"annotations": []} if kind == "text" else {})


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
