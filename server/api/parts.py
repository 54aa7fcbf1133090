"""Parts of a body that have one shape in several protocols."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator

from launcher.text.conversation import ANY_OBJECT, Schema, Tool
from server.api.bodies import Object
from server.api.errors import invalid, unsupported

_TEXT_TYPES = {"text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"}


class Part(Object):
    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))

    def checked_text(self, param: str) -> str:
        if self.type not in _TEXT_TYPES:
            raise unsupported(f"images, audio or files (a part of type {self.type[:40]!r})", param)
        if self.text is None:
            raise invalid("A text part needs `text`.", param)
        return self.text


def text_of(content: str | list[Part], param: str, between: str = "") -> str:
    if isinstance(content, str):
        return content
    return between.join(part.checked_text(param) for part in content)


class Function(Object):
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


class Format(Object):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def translate(self, param: str) -> Schema | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise invalid(f"{param} has the type json_schema, so it needs a `schema`.", param)
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.schema_}[self.type]


class Effort(Object):
    effort: str | None = None


class Thinking(Object):
    type: str

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"
