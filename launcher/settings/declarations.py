"""Flatten the schema into a table by dotted key, and parse or format one setting's value."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from reprlib import Repr
from types import NoneType
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from launcher.errors import Problem, SettingsError
from launcher.settings.masking import MASK, mask_value
from launcher.settings.schema import Option, Settings
from launcher.settings.sizes import format_size
from launcher.settings.value_types import Expects

BUDGET_KEYS = ("memory.utilization", "memory.budget_gib")

_short_repr = Repr()
_short_repr.maxstring = 80


@dataclass(frozen=True)
class Declaration:
    """One setting: its dotted key, its annotated type (`kind`), its default and its metadata."""

    key: str
    kind: Any
    default: Any
    option: Option

    @property
    def variable(self) -> str:
        """The name of the setting's environment variable, such as LAUNCH_BATCH__PARALLEL."""
        return "LAUNCH_" + self.key.upper().replace(".", "__")

    @property
    def flags(self) -> list[str]:
        return self.option.flags.split()

    @property
    def flag(self) -> str:
        """The main flag. For an on/off pair, this is the one that turns the setting on."""
        return self.flags[0].partition("/")[0]

    @property
    def expects(self) -> Expects:
        return next(extra for extra in get_args(self.kind) if isinstance(extra, Expects))

    @property
    def default_text(self) -> str:
        return self.option.unset if self.default in (None, ()) else self.show(self.default)

    def show(self, value: Any) -> str:
        """Format a value for display. Secrets are masked."""
        if value is None or value in ((), []):
            return "unset"
        if self.option.secret:
            return MASK
        if isinstance(value, bool):
            return "on" if value else "off"
        if self.expects.metavar == "SIZE":
            return format_size(value)
        if isinstance(value, dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, tuple | list):
            return ",".join(item if isinstance(item, str) else item["address"] for item in value)
        return f"{value:g}" if isinstance(value, float) else str(value)

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)

    def parse(self, raw: object, where: str) -> Any:
        """Validate and convert a raw value. `where` names its source in the error message."""
        word = raw.strip().lower() if isinstance(raw, str) else None
        if self.can_be_unset and word in self.option.unset_words:
            return None
        try:
            return self.adapter.validate_python(raw)
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = (
                f": {first_error['ctx']['error']}" if first_error["type"] == "value_error" else ""
            )
            shown = "the value" if self.option.secret else _short_repr.repr(mask_value(raw))
            message = f"{shown} is not valid{cause}. Use {self.expects.fix}."
            raise SettingsError(Problem(where, self.key, message)) from None

    @property
    def can_be_unset(self) -> bool:
        """Whether `none` or `auto` may be given, to clear the value from a lower layer."""
        return self.default is None and not self.option.secret and self.key not in BUDGET_KEYS


def _declarations() -> Iterator[Declaration]:
    """Yield a declaration for each field of each section of `Settings`."""
    for section, section_field in Settings.model_fields.items():
        model: Any = section_field.annotation
        for name, annotation in model.__annotations__.items():
            *_, option = get_args(annotation)
            value_type = get_args(annotation)[0]
            is_optional = NoneType in get_args(value_type)
            kind = get_args(value_type)[0] if is_optional else annotation
            yield Declaration(f"{section}.{name}", kind, model.model_fields[name].default, option)


DECLARATIONS = {declaration.key: declaration for declaration in _declarations()}
SECRETS = [declaration for declaration in DECLARATIONS.values() if declaration.option.secret]
