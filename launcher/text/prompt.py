"""A prompt's tokens, with what the engine and the answer need to know about them."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from launcher.errors import LaunchError
from launcher.memory.grammars import Grammar

if TYPE_CHECKING:
    from launcher.text.grammar.spec import GrammarSpec
    from launcher.text.tools.format import ToolFormat

Section = Literal["start", "reasoning", "text"]  # at the start, either of the others may follow


class BadPrompt(LaunchError):
    """`field` is the part of the conversation that is at fault."""

    exit_status = 2

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(BadPrompt):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"The prompt has about {tokens} tokens, and the context holds {limit}.")
        self.tokens = tokens


@dataclass(frozen=True)
class ParserConfig:
    """What the answer to a chat may hold."""

    section: Section = "start"
    continued: bool = False
    tool_format: "ToolFormat | None" = None
    tools: str = "{}"  # their signatures, packed
    max_calls: int | None = None
    json: bool = False


@dataclass(frozen=True)
class Prompt:
    tokens: "array[int]"
    boundaries: tuple[int, ...] = ()  # where later prompts are likely to part from this one
    parser_config: ParserConfig | None = None  # None: the answer is plain text
    grammar_spec: "GrammarSpec | None" = None  # what the answer is to be held to
    grammar: Grammar | None = None  # takes the place of `grammar_spec` once it has been checked

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar_spec or self.grammar)
