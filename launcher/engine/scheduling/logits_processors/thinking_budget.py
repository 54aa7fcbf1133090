"""Thinking budgets: once a model has reasoned for that many tokens, force its closing marker.

Like the output parser, this follows the completion's text and not its token ids, since a marker
that is no special token has many spellings.
"""

import codecs
from dataclasses import dataclass, replace
from typing import Literal

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.logits_processors.base import ALL_TOKENS, TokenSet
from launcher.text.grammar.vocabulary import Vocabulary
from launcher.text.parsing.reasoning_format import ReasoningMarkers
from launcher.text.prompt import Section

_MAX_EXTRA_TOKENS = 3  # past the budget, to finish a UTF-8 character
_TAIL_BYTES = 128  # more than any marker, or the part of a header that names the reasoning

_Phase = Section | Literal["done"]  # when "done", no more reasoning can follow


@dataclass(frozen=True)
class ThinkingBudget:
    """A `LogitsProcessor` that closes the reasoning at the budget, and lets the model go on.

    Where a turn is several messages, the model then chooses the next header, which may call a
    tool but may not begin more reasoning. If it finds a way to, it is led on to its answer.
    """

    markers: ReasoningMarkers
    vocabulary: Vocabulary
    num_tokens_left: int
    phase: _Phase
    tail: bytes = b""  # the end of the phase's text
    num_closing_tokens: int = 0  # how many of `_closing` the completion ends with
    was_cut: bool = False

    @classmethod
    def for_request(
        cls, request: Request, vocabulary: Vocabulary | None
    ) -> "ThinkingBudget | None":
        markers = request.reasoning_markers
        budget = request.sampling.thinking_budget
        if markers is None or budget is None:
            return None
        assert vocabulary, "The engine was given no vocabulary"
        return cls(markers, vocabulary, budget, markers.section)

    def after(self, token_id: int) -> "ThinkingBudget":
        if self.phase == "done":
            return self
        is_reasoning = self.phase == "reasoning"
        phase, tail = self._read(self.tail + self.vocabulary.spelling(token_id))
        closing = self._closing
        num_closing_tokens = int(is_reasoning and token_id == closing[0])
        if self.num_closing_tokens and token_id == closing[self.num_closing_tokens]:
            num_closing_tokens = self.num_closing_tokens + 1
        return replace(
            self,
            num_tokens_left=self.num_tokens_left - is_reasoning,
            phase=phase,
            tail=tail[-_TAIL_BYTES:],
            num_closing_tokens=num_closing_tokens % len(closing),
            was_cut=self.was_cut or (num_closing_tokens == len(closing) and self._is_spent),
        )

    def allowed(self) -> TokenSet:
        if not self._is_spent or self.phase in ("text", "done"):
            return ALL_TOKENS
        if self.num_closing_tokens or (self.phase == "reasoning" and self._may_close):
            return 1 << self._closing[self.num_closing_tokens]
        token_id = self.markers.header_token
        if self.phase == "start" and self.tail and token_id is not None:
            header = self.tail + self.vocabulary.spelling(token_id)
            if header.endswith(self.markers.format.reasoning_header.encode()):
                return ~(1 << token_id)
        return ALL_TOKENS

    def may_restrict(self, num_unknown_tokens: int) -> bool:
        if self.phase == "done" or num_unknown_tokens < self.num_tokens_left:
            return False
        return self.phase != "text" or num_unknown_tokens > 1  # one to end it, one of a header

    @property
    def _is_spent(self) -> bool:
        return self.num_tokens_left <= 0

    @property
    def _closing(self) -> tuple[int, ...]:
        return self.markers.answer_tokens if self.was_cut else self.markers.closing_tokens

    @property
    def _may_close(self) -> bool:
        """Whether the reasoning ends with a whole character, or has had its chance to."""
        _, num_decoded_bytes = codecs.utf_8_decode(self.tail, "ignore", False)
        return num_decoded_bytes == len(self.tail) or self.num_tokens_left <= -_MAX_EXTRA_TOKENS

    def _read(self, text: bytes) -> tuple[_Phase, bytes]:
        """Return the phase that follows this text of the present phase, and that phase's text."""
        reasoning_format = self.markers.format
        has_headers = bool(reasoning_format.next_header)
        if self.phase != "start":
            _, closing, rest = text.partition(reasoning_format.think_close.encode())
            if not closing:
                return self.phase, text
            return "start" if has_headers else "done", rest
        if has_headers:
            if not any(ending.encode() in text for ending in reasoning_format.header_ends):
                return "start", text
            is_reasoning = reasoning_format.reasoning_header.encode() in text
            return "reasoning" if is_reasoning else "text", b""
        # The opening marker counts only at the very start. Later, the model is quoting it.
        opening = reasoning_format.think_open.encode()
        text = text.lstrip()
        if text.startswith(opening):
            return "reasoning", text.removeprefix(opening)
        return "start" if opening.startswith(text) else "done", text
