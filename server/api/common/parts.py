"""Parts of a body that have one shape in several protocols."""

from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from launcher.text.conversation import ANY_OBJECT, Message, Schema, Tool
from server.api.common.bodies import RequestModel
from server.api.common.errors import invalid

ThinkingBudget = Annotated[int, Field(ge=-1, le=2**40)]  # -1 for no limit

_VERBOSITY = {"low": "Keep your answers concise.", "high": "Give thorough, detailed answers."}


class Function(RequestModel):
    """The definition of a function tool."""

    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @field_validator("parameters", mode="before")
    @classmethod
    def _empty_list_is_none(cls, value: object) -> object:
        """Lua and PHP write an empty object as []."""
        return None if value == [] else value

    def translate(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class OutputFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def translate(self, param: str) -> Schema | None:
        """Return the schema that the completion must fit, or None for free text."""
        if self.type == "json_schema" and self.schema_ is None:
            raise invalid(f"{param} has the type json_schema, so it needs a `schema`.", param)
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.schema_}[self.type]


class Effort(RequestModel):
    effort: str | None = None


class Thinking(RequestModel):
    type: str
    budget_tokens: ThinkingBudget | None = None

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"


def with_verbosity(messages: list[Message], verbosity: str | None) -> list[Message]:
    """Add OpenAI's `verbosity` to the system prompt: no open model's template has that option."""
    if verbosity not in _VERBOSITY:
        return messages
    num_instructions = len(list(takewhile(lambda message: message.role == "system", messages)))
    return [
        *messages[:num_instructions],
        Message("system", _VERBOSITY[verbosity]),
        *messages[num_instructions:],
    ]
