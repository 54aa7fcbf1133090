"""OpenAI's responses: POST /v1/responses. Nothing is stored, so each request brings its history."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from launcher.text import conversation
from launcher.text.events import CallBegun
from server.api.blocks import BlockWriter, Kind
from server.api.bodies import Many, Object, Refusals
from server.api.encoding import GrowingText, Json, Raw
from server.api.errors import ApiError, invalid, unsupported
from server.api.options import ConversationBody, Length
from server.api.parts import Effort, Format, Part, text_of
from server.api.writer import Usage, Writer, WriterContext

_BETWEEN = "\n\n"
_NOT_STORED = "(it stores nothing, so send the whole history in `input`, with `store: false`)"
_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}

Namespaces = dict[str, tuple[str, str]]  # by the name that the model sees: namespace, own name


class Item(Object):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Many[Part] = ""
    summary: Many[Part] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    output: str | Many[Part] = ""

    def translate(self) -> conversation.Message:
        match self.type:
            case "message" if self.role:
                text = text_of(self.content, "input", "" if self.role == "assistant" else _BETWEEN)
                return conversation.Message(
                    "system" if self.role == "developer" else self.role, text
                )
            case "message":
                raise invalid("A message in `input` needs a `role`.", "input")
            case "reasoning":
                text = text_of(self.content or self.summary or "", "input", _BETWEEN)
                return conversation.Message("assistant", reasoning=text)
            case "function_call":
                name = _qualified(self.namespace, self.name)
                call = conversation.Call(self.call_id, name, self.arguments)
                return conversation.Message("assistant", calls=(call,))
            case "function_call_output":
                text = text_of(self.output, "input", _BETWEEN)
                return conversation.Message("tool", text, call_id=self.call_id)
            case "item_reference":
                raise unsupported(f"references to earlier items {_NOT_STORED}", "input")
        raise unsupported(f"input items of type {self.type[:40]!r}", "input")


class Tool(Object):
    model_config = ConfigDict(extra="allow")

    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    tools: Many["Tool"] | None = None

    def functions(self, namespace: str = "") -> Iterator[tuple[str, "Tool"]]:
        """Hosted tools, such as web search, are left out: the model never hears of them."""
        if self.type == "custom":
            raise unsupported("tools of type 'custom' (use a function)", "tools")
        if self.type == "function" and not self.name:
            raise invalid("A function tool needs `name` beside `type`.", "tools")
        if self.type == "function":
            yield namespace, self
        for tool in self.tools or ():
            yield from tool.functions(self.name)


class NamedChoice(Object):
    type: Literal["function"]
    name: str
    namespace: str = ""


class TextOptions(Object):
    format: Format | None = None


class ResponseBody(ConversationBody):
    refused: ClassVar[Refusals] = ConversationBody.refused | {
        "previous_response_id": (f"previous_response_id {_NOT_STORED}", [""]),
        "conversation": (f"stored conversations {_NOT_STORED}", []),
        "prompt": (f"stored prompts {_NOT_STORED}", []),
        "background": ("responses in the background", [False]),
        "top_logprobs": ("log-probabilities here (use /v1/chat/completions)", [0]),
        "response_format": ("response_format here (use text.format)", []),
    }
    params: ClassVar[dict[str, str]] = {"messages": "input", "output_schema": "text.format"}

    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: Effort = Field(default_factory=Effort)
    metadata: dict[str, Any] | None = None

    @property
    def answer_limit(self) -> int | None:
        return self.max_output_tokens or self.max_tokens

    def conversation(self) -> conversation.Conversation:
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        system = [conversation.Message("system", self.instructions)] if self.instructions else []
        choice = self.tool_choice
        return conversation.Conversation(
            system + [item.translate() for item in items],
            [
                conversation.Tool(_qualified(space, f.name), f.description, f.parameters, f.strict)
                for space, f in self._functions()
            ],
            choice
            if isinstance(choice, str)
            else conversation.NamedTool(_qualified(choice.namespace, choice.name)),
            self.parallel_tool_calls,
            self.text.format.translate("text.format") if self.text.format else None,
            effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )

    def writer(self) -> Callable[[WriterContext], Writer]:
        choice = self.tool_choice
        echo = self.model_dump(include={*_ECHOED, "parallel_tool_calls"}) | {
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
        }
        return partial(
            ResponseWriter,
            echo={key: Raw.of(value) for key, value in echo.items()},
            namespaces={_qualified(s, f.name): (s, f.name) for s, f in self._functions() if s},
        )

    def _functions(self) -> list[tuple[str, Tool]]:
        return [each for tool in self.tools for each in tool.functions()]


class ResponseWriter(BlockWriter):
    def __init__(self, context: WriterContext, echo: Json, namespaces: Namespaces) -> None:
        super().__init__(context)
        self._namespaces, self._numbers = namespaces, count()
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
        self._text = GrowingText(self._context.charge)
        self._item: Json = {"id": f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"}
        if call:
            space, name = self._namespaces.get(call.name, ("", call.name))
            self._item |= {"type": "function_call", "call_id": call.id, "name": name}
            self._item |= {"arguments": ""} | ({"namespace": space} if space else {})
        elif kind == "text":
            self._item |= {"type": "message", "role": "assistant", "content": []}
        else:
            self._item |= {"type": "reasoning", "summary": [], "content": []}
        yield self._item_event("added", self._item | {"status": "in_progress"})
        if not call:
            yield self._part_event(kind, "content_part.added", part=_part(kind, ""))

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        self._text.add(text)
        yield self._part_event(kind, f"{_EVENTS[kind]}.delta", delta=text)

    def close(self, kind: Kind, complete: bool) -> Iterator[Json]:
        item = self._item | {"status": "completed" if complete else "incomplete"}
        if kind != "call":
            item["content"] = [_part(kind, self._text)]
            yield self._part_event(kind, f"{_EVENTS[kind]}.done", text=self._text)
            yield self._part_event(kind, "content_part.done", part=item["content"][0])
        else:
            item["arguments"] = self._text
            if complete:
                done = {"arguments": self._text, "name": item["name"]}
                yield self._part_event(kind, f"{_EVENTS[kind]}.done", **done)
        yield self._item_event("done", item)
        if complete or kind != "call" or self._context.stream:
            self._blocks.add(item)
        self._text.close()

    def whole(self, usage: Usage) -> Json:
        ending: Json = {"status": "completed"}
        if self._end.reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._head | ending | {"output": self._blocks, "usage": _usage(usage)}

    def begin(self, usage: Usage) -> Iterator[bytes]:
        yield from self._announce("created", self._head | {"status": "in_progress"})
        yield from self.keep_alive()

    def keep_alive(self) -> Iterable[bytes]:
        """A comment does not reset every client's idle timer, and reading a prompt can be long."""
        if self._index >= 0:
            return super().keep_alive()
        return self._announce("in_progress", self._head | {"status": "in_progress"})

    def end(self, usage: Usage) -> Iterator[bytes]:
        response = self.whole(usage)
        return self._announce(response["status"], response)

    def fail(self, error: ApiError) -> Iterator[bytes]:
        code = "server_error" if error.status >= 500 else error.code
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._announce("failed", self._head | failure)

    def events(self, bodies: Iterable[Json]) -> Iterator[bytes]:
        return super().events(body | {"sequence_number": next(self._numbers)} for body in bodies)

    def _announce(self, name: str, response: Json) -> Iterator[bytes]:
        return self.events([{"type": f"response.{name}", "response": response}])

    def _item_event(self, name: str, item: Json) -> Json:
        return {"type": f"response.output_item.{name}", "output_index": self._index, "item": item}

    def _part_event(self, kind: Kind, name: str, /, **fields: object) -> Json:
        place: Json = {"item_id": self._item["id"], "output_index": self._index}
        place |= {} if kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if name.startswith("output_text") else {}
        return {"type": f"response.{name}", **place, **fields}


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _part(kind: Kind, text: object) -> Json:
    return {"type": _EVENTS[kind], "text": text} | ({"annotations": []} if kind == "text" else {})


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.answer,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.answer,
    }
