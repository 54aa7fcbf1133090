"""The markers with which a model sets its reasoning apart from its answer."""

from dataclasses import dataclass
from typing import Any

from launcher.text.prompt import Section

HEADER_END = "<|message|>"


@dataclass(frozen=True)
class ReasoningFormat:
    think_open: str = ""
    think_close: str = ""
    text_open: str = ""
    ignored: tuple[str, ...] = ()  # markers within the text that say nothing
    # Where a turn is several messages: each begins with a header and ends with `think_close`.
    next_header: str = ""
    reasoning_header: str = ""
    header_ends: tuple[str, ...] = (HEADER_END,)
    efforts: tuple[str, ...] = ()  # those that the model knows, if its template takes any word

    @property
    def markers(self) -> tuple[str, ...]:
        own = (self.think_open, self.think_close, self.text_open, self.next_header, *self.ignored)
        return tuple(filter(None, own))

    def first_section(self, prompt: str) -> Section:
        if self.think_open and prompt.rstrip().endswith(self.think_open):
            return "reasoning"
        return "start"


_HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|channel|>final<|message|>",
    next_header="<|start|>assistant",
    reasoning_header="<|channel|>analysis",
    efforts=("low", "medium", "high"),
)
_ADDRESSED = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|>",
    " to=user<|message|>",
    ignored=("<|eot|>",),
    next_header="<|start|>assistant",
    reasoning_header="to=self",
)
_INKLING = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|>",
    "<|content_text|>",
    next_header="<|message_model|>",
    reasoning_header="<|content_thinking|>",
    header_ends=("<|content_thinking|>", "<|content_text|>"),
)


def detect_reasoning_format(tokenizer: Any) -> ReasoningFormat:
    added = set(map(str, tokenizer.added_tokens_decoder.values()))
    template = str(tokenizer.chat_template)
    if tokenizer.response_initial_state == "header" or "to=self<|message|>" in template:
        return _ADDRESSED
    if {"<|channel|>", HEADER_END} <= added:
        return _HARMONY
    if {_INKLING.think_open, _INKLING.next_header} <= added:
        return _INKLING
    for tag in ("mm:think", "seed:think"):  # MiniMax M3 and Seed-OSS, which mlx-lm does not know
        if f"<{tag}>" in template:
            return ReasoningFormat(f"<{tag}>", f"</{tag}>")
    if "[THINK]" in added:
        return ReasoningFormat("[THINK]", "[/THINK]")
    if tokenizer.has_thinking:
        ignored = tuple(tokenizer.structural_markers)
        return ReasoningFormat(
            tokenizer.think_start, tokenizer.think_end, "".join(ignored[:1]), ignored
        )
    return ReasoningFormat("<think>", "</think>") if "<think>" in template else ReasoningFormat()
