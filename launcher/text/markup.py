"""The markers with which a model sets reasoning and tool calls apart from its answer."""

from typing import Any

CONTENT, REASONING, TOOL = "normal", "reasoning", "tool"

Transitions = dict[str, dict[str, str]]  # section -> marker -> next section

# OpenAI's harmony format, for which mlx-lm has no description.
_HARMONY: Transitions = {
    "header": {"analysis<|message|>": REASONING, "<|message|>": CONTENT},
    REASONING: {"<|end|>": "header"},
    CONTENT: {"<|end|>": "header"},
}


class Markup:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._own = {s: dict(moves) for s, moves in tokenizer.response_transitions.items()}
        self._first = tokenizer.response_initial_state or CONTENT
        if not self._own and {"<|channel|>", "<|message|>"} <= set(map(str, added.values())):
            self._own, self._first = _HARMONY, "header"
        markers = "".join(m for moves in self.transitions(tools=True).values() for m in moves)
        special = {token: str(text) for token, text in added.items() if text.special}
        self.hidden = {token: text for token, text in special.items() if text not in markers}

    def first_section(self, prompt: str) -> str:
        opening = self.tokenizer.think_start
        return REASONING if opening and prompt.rstrip().endswith(opening) else self._first

    def transitions(self, tools: bool) -> Transitions:
        tokenizer = self.tokenizer
        table: Transitions = {CONTENT: dict.fromkeys(tokenizer.structural_markers, CONTENT)}
        table |= {REASONING: {}, TOOL: {}}
        if tokenizer.has_thinking:
            table[CONTENT][tokenizer.think_start] = REASONING
            table[REASONING][tokenizer.think_end] = CONTENT
        if tools and tokenizer.has_tool_calling:
            table[CONTENT][tokenizer.tool_call_start] = TOOL
            if tokenizer.tool_call_end:
                table[TOOL][tokenizer.tool_call_end] = CONTENT
        return table | {
            section: table.get(section, {}) | moves for section, moves in self._own.items()
        }
