"""A model's chat template as a function, with its switches for thinking."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from launcher.memory.image_layouts import ImageLayout
from launcher.text.conversation import Conversation, Tool
from launcher.text.images import IMAGE_MARK, has_images
from launcher.text.mlx_lm_compat import chat_template_parameters
from launcher.text.parsing.reasoning_format import ReasoningFormat
from launcher.text.prompt import BadPrompt
from launcher.text.quoting import QUOTE_MARK
from launcher.text.tools.format import NO_PARAMETERS

Entry = dict[str, Any]  # a message as templates take it

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HELLO = [{"role": "user", "content": "Hello"}]


class Template:
    """Renders messages with a chat template, and finds out which variables control thinking."""

    def __init__(
        self,
        tokenizer: Any,
        reasoning_format: ReasoningFormat,
        image_layout: ImageLayout | None = None,
    ) -> None:
        self._image_layout = image_layout
        self._tokenizer = tokenizer
        self._reasoning_format = reasoning_format
        parameter_names = chat_template_parameters(tokenizer)
        self._reserved = {*parameter_names, "messages"} - {
            "thinking",
            "enable_thinking",
            "documents",
        }
        # Some vision models' templates show a message's text only if it is in a list of parts.
        self._needs_parts = False
        if "Hello" not in self.try_render(_HELLO):
            self._needs_parts = "Hello" in self.try_render(list(map(_with_parts, _HELLO)))

    def render(
        self,
        messages: list[Entry],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] = {},
        prompt: bool = True,
    ) -> str:
        """Render messages as text, or raise BadPrompt. `prompt` is `add_generation_prompt`.

        Each picture's mark comes to stand where the template writes its marker.
        """
        options = dict(variables)
        if tools:
            options["tools"] = list(map(declaration, tools))
        if self._image_layout and any(has_images(message["content"]) for message in messages):
            return self._render_images(messages, self._image_layout, options, prompt)
        return self._apply(messages, options, prompt)

    def _render_images(
        self, messages: list[Entry], layout: ImageLayout, options: dict[str, Any], prompt: bool
    ) -> str:
        """Render pictures as image parts where the template takes those, and else inside the text.

        Many templates take an image part in a user's message and not in a tool's result, and some
        take none at all.
        """
        before, after = layout.around_marker

        def in_text(message: Entry) -> Entry:
            content = IMAGE_MARK.sub(lambda mark: before + mark[0] + after, message["content"])
            return {**message, "content": content}

        roles_with_images = {entry["role"] for entry in messages if has_images(entry["content"])}
        attempts = [("user", "tool"), ("user",)] if "tool" in roles_with_images else [("user",)]
        for roles in attempts:
            entries = []
            marks = []
            for message in messages:
                if message["role"] in roles and has_images(message["content"]):
                    marks += IMAGE_MARK.findall(message["content"])
                    entries.append(_with_image_parts(message))
                else:
                    entries.append(in_text(message))
            with suppress(BadPrompt):
                first, *rest = self._apply(entries, options, prompt).split(layout.marker)
                if len(rest) == len(marks):
                    return first + "".join(map("".join, zip(marks, rest, strict=True)))
        return self._apply(list(map(in_text, messages)), options, prompt)

    def _apply(self, messages: list[Entry], options: dict[str, Any], prompt: bool) -> str:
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

    def try_render(
        self, messages: list[Entry], tools: Sequence[Tool] = (), **variables: Any
    ) -> str:
        """Render a prompt, or return "" if the template rejects the messages."""
        try:
            return self.render(messages, tools, variables)
        except BadPrompt:
            return ""

    @cached_property
    def is_empty(self) -> bool:
        """Whether the template writes nothing, such as one of only white space or comments."""
        try:
            return not self.render(_HELLO).strip()
        except BadPrompt:
            return self._tokenizer.chat_template == ""

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        """Return the template's variables: those for thinking, overridden by the client's."""
        if reserved := conversation.variables.keys() & self._reserved:
            message = f"chat_template_kwargs may not set {min(reserved)}. Leave it out."
            raise BadPrompt(message, "variables")
        thinking = thinking_requested(conversation)
        switches = {} if thinking is None else self.switches(thinking)
        effort = "none" if thinking is False else conversation.effort
        if thinking and not effort and self._efforts.get("none") == self._thinking_prompt():
            effort = "high"  # the effort is this template's only switch, and is off by default
        if effort and (level := self._round_down(effort)):
            switches["reasoning_effort"] = level
        return switches | dict(conversation.variables)

    def switches(self, thinking: bool) -> dict[str, Any]:
        """Return the variables that turn thinking on or off."""
        switches: dict[str, Any] = dict.fromkeys(self._switches, thinking)
        if self._has_thinking_mode:
            switches["thinking_mode"] = "enabled" if thinking else "disabled"
        return switches

    @cached_property
    def _switches(self) -> list[str]:
        """The names of the boolean variables that turn thinking on."""
        on, off = (self.try_render(_HELLO, thinking=value) for value in (True, False))
        return ["enable_thinking", *(["thinking"] if on and off and on != off else [])]

    @cached_property
    def _has_thinking_mode(self) -> bool:
        """Whether the template has MiniMax M3's `thinking_mode`. DeepSeek's takes other values."""
        on, off = (self.try_render(_HELLO, thinking_mode=mode) for mode in ("enabled", "disabled"))
        return bool(on and off) and on != off

    def _thinking_prompt(self, **variables: Any) -> str:
        """Render a greeting with thinking on, since some templates read the effort only then."""
        return self.try_render(_HELLO, (), **self.switches(True), **variables)

    @cached_property
    def _efforts(self) -> dict[str, str]:
        """The sample prompt for each reasoning effort that the template accepts."""
        efforts = self._reasoning_format.efforts or _EFFORTS
        prompts = {effort: self._thinking_prompt(reasoning_effort=effort) for effort in efforts}
        return {effort: prompt for effort, prompt in prompts.items() if prompt}

    @cached_property
    def _levels(self) -> list[str]:
        """The reasoning efforts that the template really distinguishes, from the lowest.

        Some templates raise on an unknown effort. Others silently use their default, which may be
        the highest, so an effort does not count if its prompt is that of another level.
        """
        prompts = self._efforts
        default = self._thinking_prompt(reasoning_effort="unknown")
        if len(set(prompts.values())) == 1:
            return list(prompts)
        levels = []
        for effort, prompt in prompts.items():
            alike = [level for level in prompts if prompts[level] == prompt]
            named = [level for level in alike if re.search(rf"(?i)\b{level}\b", prompt)]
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
    """Return a message with its content as a list of one text part, unless it is a list."""
    if isinstance(message["content"], list):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_image_parts(message: Entry) -> Entry:
    """Return a message with its content as a list of text parts and image parts."""
    parts = [
        {"type": "image"} if has_images(piece) else {"type": "text", "text": piece}
        for piece in IMAGE_MARK.split(message["content"])
        if piece
    ]
    return {**message, "content": parts}


def thinking_requested(conversation: Conversation) -> bool | None:
    """Return whether the request turns thinking on or off, or None if it leaves that open."""
    enable_thinking = conversation.variables.get("enable_thinking")
    if isinstance(enable_thinking, bool):
        return enable_thinking
    return (
        False
        if conversation.effort == "none" and conversation.thinking is None
        else conversation.thinking
    )


def declaration(tool: Tool) -> Entry:
    """Return a tool in OpenAI's form, which chat templates expect."""
    parameters = tool.parameters or NO_PARAMETERS
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
