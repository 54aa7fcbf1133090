"""The schema as a flat table of dotted keys, and the checking of one value against it."""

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

_brief = Repr()
_brief.maxstring = 80


@dataclass(frozen=True)
class Declaration:
    key: str
    kind: Any
    default: Any
    option: Option

    @property
    def variable(self) -> str:
        return "LAUNCH_" + self.key.upper().replace(".", "__")

    @property
    def flags(self) -> list[str]:
        return self.option.flags.split()

    @property
    def flag(self) -> str:
        return self.flags[0].partition("/")[0]

    @property
    def expects(self) -> Expects:
        return next(extra for extra in get_args(self.kind) if isinstance(extra, Expects))

    @property
    def default_text(self) -> str:
        return self.option.unset if self.default in (None, ()) else self.show(self.default)

    def show(self, value: Any) -> str:
        if value is None or value in ((), []):
            return "unset"
        if self.option.secret:
            return MASK
        if isinstance(value, bool):
            return "on" if value else "off"
        if self.expects.metavar == "SIZE":
            return format_size(value)
        if isinstance(value, tuple | list):
            return ",".join(each if isinstance(each, str) else each["address"] for each in value)
        return f"{value:g}" if isinstance(value, float) else str(value)

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)

    def parse(self, raw: object, where: str) -> Any:
        if self.can_be_unset and isinstance(raw, str) and raw.strip().lower() in ("none", "auto"):
            return None
        try:
            return self.adapter.validate_python(raw)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f": {first['ctx']['error']}" if first["type"] == "value_error" else ""
            shown = "the value" if self.option.secret else _brief.repr(mask_value(raw))
            message = f"{shown} is not valid{cause}. Use {self.expects.fix}."
            raise SettingsError(Problem(where, self.key, message)) from None

    @property
    def can_be_unset(self) -> bool:
        """`none` and `auto` take back what a lower layer gave to such a setting."""
        return self.default is None and not self.option.secret and self.key not in BUDGET_KEYS


def _declarations() -> Iterator[Declaration]:
    for section, holder in Settings.model_fields.items():
        model: Any = holder.annotation
        for name, annotation in model.__annotations__.items():
            *_, option = get_args(annotation)
            inner = get_args(annotation)[0]
            optional = NoneType in get_args(inner)
            kind = get_args(inner)[0] if optional else annotation
            yield Declaration(f"{section}.{name}", kind, model.model_fields[name].default, option)


DECLARATIONS = {declaration.key: declaration for declaration in _declarations()}
SECRETS = [declaration for declaration in DECLARATIONS.values() if declaration.option.secret]
