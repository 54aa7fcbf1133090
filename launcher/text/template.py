"""A model's chat template as a function, with its switches for thinking."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from launcher.text.conversation import Conversation, Tool
from launcher.text.markup import Markup
from launcher.text.prompt import BadPrompt
from launcher.text.tools.format import NO_PARAMETERS

Entry = dict[str, Any]  # a message as templates take it

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HELLO = [{"role": "user", "content": "Hello"}]


class Template:
    def __init__(self, tokenizer: Any, markup: Markup) -> None:
        self._tokenizer, self._markup = tokenizer, markup
        own = inspect.signature(tokenizer._tokenizer.apply_chat_template).parameters
        self._reserved = {*own, "messages"} - {"thinking", "enable_thinking", "documents"}

    def render(
        self,
        messages: list[Entry],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] = {},
        prompt: bool = True,
    ) -> str:
        options = {**variables, **({"tools": list(map(declaration, tools))} if tools else {})}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt, **options
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadPrompt(f"The model's chat template rejects these messages: {error}") from None

    def attempt(self, messages: list[Entry], tools: Sequence[Tool] = (), **variables: Any) -> str:
        """The prompt, or nothing if the template refuses."""
        try:
            return self.render(messages, tools, variables)
        except BadPrompt:
            return ""

    def variables(self, chat: Conversation) -> dict[str, Any]:
        """The client's own, over those that say whether and how hard to think."""
        if taken := chat.variables.keys() & self._reserved:
            message = f"chat_template_kwargs may not set {min(taken)}. Leave it out."
            raise BadPrompt(message, "variables")
        thinking, switches = thinks(chat), dict[str, Any]()
        if thinking is not None:
            switches = dict.fromkeys(self._switches, thinking)
        effort = "none" if thinking is False else chat.effort
        if thinking and not effort and self._efforts.get("none") == self.attempt(_HELLO):
            effort = "high"  # the effort is this template's only switch, and is off by default
        if effort and (known := self._nearest(effort)):
            switches["reasoning_effort"] = known
        return switches | dict(chat.variables)

    @cached_property
    def _switches(self) -> list[str]:
        on, off = (self.attempt(_HELLO, thinking=value) for value in (True, False))
        return ["enable_thinking", *(["thinking"] if on and off and on != off else [])]

    @cached_property
    def _efforts(self) -> dict[str, str]:
        efforts = self._markup.efforts or _EFFORTS
        prompts = {effort: self.attempt(_HELLO, reasoning_effort=effort) for effort in efforts}
        return {effort: prompt for effort, prompt in prompts.items() if prompt}

    def _nearest(self, effort: str) -> str | None:
        """Clients know other levels than models do, and some templates raise on those."""
        if effort not in _EFFORTS:
            return effort
        known = [each for each in self._efforts if each != "none" or effort == "none"]
        wanted = _EFFORTS.index(effort)
        return min(known, key=lambda each: abs(_EFFORTS.index(each) - wanted - 0.1), default=None)


def thinks(chat: Conversation) -> bool | None:
    own = chat.variables.get("enable_thinking")
    if isinstance(own, bool):
        return own
    return False if chat.effort == "none" and chat.thinking is None else chat.thinking


def declaration(tool: Tool) -> Entry:
    parameters = tool.parameters or NO_PARAMETERS
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
