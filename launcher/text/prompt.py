"""A prompt's tokens, with what the engine and the output parser need to know about them."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from launcher.errors import LaunchError
from launcher.memory.grammars import Grammar

if TYPE_CHECKING:
    from launcher.text.grammar.spec import GrammarSpec
    from launcher.text.parsing.reasoning_format import ReasoningMarkers
    from launcher.text.tools.format import ToolFormat

# The part of its turn that the model is writing. At "start", reasoning or text may follow.
Section = Literal["start", "reasoning", "text"]


class BadPrompt(LaunchError):
    """The request cannot be made into a prompt. `field` names the Conversation field at fault."""

    exit_status = 2

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(BadPrompt):
    """The prompt exceeds the context length. `tokens` is its length, which may be an estimate."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"The prompt has about {tokens} tokens, and the context holds {limit}.")
        self.tokens = tokens


@dataclass(frozen=True)
class ParserConfig:
    """What the output parser should expect in the completion of a chat."""

    section: Section = "start"  # where the completion begins
    continued: bool = False  # the completion continues an assistant message of the client's
    tool_format: "ToolFormat | None" = None
    tools: str = "{}"  # the tools' argument types, from `pack_signatures`
    max_calls: int | None = None
    json: bool = False  # the request has an output schema


class ImageSpan(NamedTuple):
    """The part of a prompt from a picture's first image token to its last."""

    number: int  # of the picture, among the request's
    offset: int
    length: int


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, and how its completion is to be constrained and parsed."""

    tokens: "array[int]"
    boundaries: tuple[int, ...] = ()  # token positions where later prompts are likely to diverge
    parser_config: ParserConfig | None = None  # None: the completion is plain text
    grammar_spec: "GrammarSpec | None" = None  # describes the grammar, which is not yet built
    grammar: Grammar | None = None  # replaces `grammar_spec` once it is built and checked
    reasoning_markers: "ReasoningMarkers | None" = None  # None if the completion cannot reason
    image_spans: tuple[ImageSpan, ...] = ()

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar_spec or self.grammar)
