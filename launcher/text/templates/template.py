"""A model's chat template as a function, with its switches for thinking."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from launcher.text.conversation import Conversation, Tool
from launcher.text.mlx_lm_compat import chat_template_parameters
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt
from launcher.text.quoting import QUOTE_MARK
from launcher.text.tools.format import NO_PARAMETERS

Entry = dict[str, Any]  # a message as templates take it

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HELLO = [{"role": "user", "content": "Hello"}]


class Template:
    def __init__(self, tokenizer: Any, markup: ReasoningFormat) -> None:
        self._tokenizer, self._markup = tokenizer, markup
        own = chat_template_parameters(tokenizer)
        self._reserved = {*own, "messages"} - {"thinking", "enable_thinking", "documents"}
        # Some vision models' templates show a message's text only if it is in a list of parts.
        self._needs_parts = False
        if "Hello" not in self.attempt(_HELLO):
            self._needs_parts = "Hello" in self.attempt(list(map(_with_parts, _HELLO)))

    def render(
        self,
        messages: list[Entry],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] = {},
        prompt: bool = True,
    ) -> str:
        options = {**variables, **({"tools": list(map(declaration, tools))} if tools else {})}
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt, **options
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).replace(QUOTE_MARK, "")
            raise BadPrompt(f"The model's chat template rejects these messages: {cause}") from None

    def attempt(self, messages: list[Entry], tools: Sequence[Tool] = (), **variables: Any) -> str:
        """The prompt, or nothing if the template refuses."""
        try:
            return self.render(messages, tools, variables)
        except BadPrompt:
            return ""

    @cached_property
    def is_empty(self) -> bool:
        """Tell whether the template writes nothing, as one of only white space or comments."""
        try:
            return not self.render(_HELLO).strip()
        except BadPrompt:
            return self._tokenizer.chat_template == ""

    def variables(self, chat: Conversation) -> dict[str, Any]:
        """The client's own, over those that say whether and how hard to think."""
        if taken := chat.variables.keys() & self._reserved:
            message = f"chat_template_kwargs may not set {min(taken)}. Leave it out."
            raise BadPrompt(message, "variables")
        thinking = thinks(chat)
        switches = {} if thinking is None else self.switches(thinking)
        effort = "none" if thinking is False else chat.effort
        if thinking and not effort and self._efforts.get("none") == self._thinking_prompt():
            effort = "high"  # the effort is this template's only switch, and is off by default
        if effort and (known := self._round_down(effort)):
            switches["reasoning_effort"] = known
        return switches | dict(chat.variables)

    def switches(self, thinking: bool) -> dict[str, Any]:
        """Return the variables that turn thinking on or off."""
        switches: dict[str, Any] = dict.fromkeys(self._switches, thinking)
        if self._has_thinking_mode:
            switches["thinking_mode"] = "enabled" if thinking else "disabled"
        return switches

    @cached_property
    def _switches(self) -> list[str]:
        on, off = (self.attempt(_HELLO, thinking=value) for value in (True, False))
        return ["enable_thinking", *(["thinking"] if on and off and on != off else [])]

    @cached_property
    def _has_thinking_mode(self) -> bool:
        """Tell whether the switch is MiniMax M3's. DeepSeek's of that name takes other values."""
        on, off = (self.attempt(_HELLO, thinking_mode=mode) for mode in ("enabled", "disabled"))
        return bool(on and off) and on != off

    def _thinking_prompt(self, **variables: Any) -> str:
        """Render a greeting with thinking on, since some templates read the effort only then."""
        return self.attempt(_HELLO, (), **self.switches(True), **variables)

    @cached_property
    def _efforts(self) -> dict[str, str]:
        efforts = self._markup.efforts or _EFFORTS
        prompts = {effort: self._thinking_prompt(reasoning_effort=effort) for effort in efforts}
        return {effort: prompt for effort, prompt in prompts.items() if prompt}

    @cached_property
    def _levels(self) -> list[str]:
        """List the efforts that the template has, from the lowest.

        Some templates raise on any other. Some silently take their default, which may be the
        highest, so an effort does not count if its prompt is that of another level.
        """
        prompts = self._efforts
        default = self._thinking_prompt(reasoning_effort="unknown")
        if len(set(prompts.values())) == 1:
            return list(prompts)
        levels = []
        for effort, prompt in prompts.items():
            alike = [other for other in prompts if prompts[other] == prompt]
            named = [other for other in alike if re.search(rf"(?i)\b{other}\b", prompt)]
            if not named and prompt == default and "medium" in alike:
                named = ["medium"]
            if effort in (named or alike):
                levels.append(effort)
        return levels

    def _round_down(self, effort: str) -> str | None:
        """Return the template's highest effort that is not above this one, or else its lowest.

        Only a request for `none` gets `none`, which turns thinking off.
        """
        if effort not in _EFFORTS:
            return effort
        levels = [level for level in self._levels if level != "none" or effort == "none"]
        lower = [level for level in levels if _EFFORTS.index(level) <= _EFFORTS.index(effort)]
        return lower[-1] if lower else next(iter(levels), None)


def _with_parts(message: Entry) -> Entry:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def thinks(chat: Conversation) -> bool | None:
    own = chat.variables.get("enable_thinking")
    if isinstance(own, bool):
        return own
    return False if chat.effort == "none" and chat.thinking is None else chat.thinking


def declaration(tool: Tool) -> Entry:
    parameters = tool.parameters or NO_PARAMETERS
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
