"""The markers with which a model separates its reasoning from its visible text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.text.prompt import Section

HEADER_END = "<|message|>"


@dataclass(frozen=True)
class ReasoningFormat:
    """One family's reasoning markers. A model that does not reason has none.

    Most models put their reasoning between `think_open` and `think_close`. In others, such as
    gpt-oss, a turn is several messages. Each begins with a header and ends with `think_close`.
    """

    think_open: str = ""
    think_close: str = ""
    text_open: str = ""  # begins the visible text
    ignored: tuple[str, ...] = ()  # markers that are dropped from the visible text
    # The next three apply only where a turn is several messages.
    next_header: str = ""  # begins each header after the first
    reasoning_header: str = ""  # a header that contains this begins reasoning
    header_ends: tuple[str, ...] = (HEADER_END,)
    efforts: tuple[str, ...] = ()  # the valid reasoning efforts, if the template accepts any word

    @property
    def markers(self) -> tuple[str, ...]:
        markers = (
            self.think_open,
            self.think_close,
            self.text_open,
            self.next_header,
            *self.ignored,
        )
        return tuple(filter(None, markers))

    def first_section(self, prompt: str) -> Section:
        """Return where the completion begins: in reasoning, if the prompt has opened it."""
        if self.think_open and prompt.rstrip().endswith(self.think_open):
            return "reasoning"
        return "start"


@dataclass(frozen=True)
class ReasoningMarkers:
    """What the engine needs to follow one completion's reasoning, and to close it at a budget."""

    format: ReasoningFormat
    section: Section  # where the completion begins
    closing_tokens: tuple[int, ...]  # end the reasoning, and begin the next header if there is one
    answer_tokens: tuple[int, ...]  # those, and then the header of the visible text
    header_token: int | None  # the last token of `reasoning_header`

    @classmethod
    def of(
        cls, reasoning_format: ReasoningFormat, section: Section, encode: Callable[[str], list[int]]
    ) -> "ReasoningMarkers | None":
        """Tokenize a format's markers. Return None if no reasoning can follow `section`."""
        has_headers = bool(reasoning_format.next_header)
        if not reasoning_format.think_open or (section == "text" and not has_headers):
            return None
        closing = reasoning_format.think_close + reasoning_format.next_header
        return cls(
            reasoning_format,
            section,
            tuple(encode(closing)),
            tuple(encode(closing + reasoning_format.text_open)),
            encode(reasoning_format.reasoning_header)[-1] if has_headers else None,
        )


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
    """Choose the reasoning format from a tokenizer's added tokens and its chat template."""
    added_tokens = set(map(str, tokenizer.added_tokens_decoder.values()))
    template = str(tokenizer.chat_template)
    if tokenizer.response_initial_state == "header" or "to=self<|message|>" in template:
        return _ADDRESSED
    if {"<|channel|>", HEADER_END} <= added_tokens:
        return _HARMONY
    if {_INKLING.think_open, _INKLING.next_header} <= added_tokens:
        return _INKLING
    for tag in ("mm:think", "seed:think"):  # MiniMax M3 and Seed-OSS, which mlx-lm does not know
        if f"<{tag}>" in template:
            return ReasoningFormat(f"<{tag}>", f"</{tag}>")
    if "[THINK]" in added_tokens:
        return ReasoningFormat("[THINK]", "[/THINK]")
    if tokenizer.has_thinking:
        ignored = tuple(tokenizer.structural_markers)
        return ReasoningFormat(
            tokenizer.think_start, tokenizer.think_end, "".join(ignored[:1]), ignored
        )
    return ReasoningFormat("<think>", "</think>") if "<think>" in template else ReasoningFormat()
