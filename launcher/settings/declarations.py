"""The schema as a flat table of dotted keys, and the checking of one value against it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from reprlib import Repr
from types import NoneType
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from launcher.errors import Problem, SettingsError
from launcher.settings.kinds import Expects
from launcher.settings.schema import Option, Settings

BUDGET_KEYS = ("memory.utilization", "memory.budget_gib")
MASK = "********"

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

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)

    def parse(self, raw: object, where: str) -> Any:
        if self._unsets(raw):
            return None
        try:
            return self.adapter.validate_python(raw)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f": {first['ctx']['error']}" if first["type"] == "value_error" else ""
            shown = MASK if self.option.secret else _brief.repr(raw)
            message = f"{shown} is not valid{cause}. Use {self.expects.fix}."
            raise SettingsError(Problem(where, self.key, message)) from None

    def _unsets(self, raw: object) -> bool:
        """`none` and `auto` take back what a lower layer gave to an optional setting."""
        optional = self.default is None and not self.option.secret and self.key not in BUDGET_KEYS
        return optional and isinstance(raw, str) and raw.strip().lower() in ("none", "auto")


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
