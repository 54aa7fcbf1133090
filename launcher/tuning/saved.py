"""A result as it is stored. Tables, verdicts and pages are all drawn from this form."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError, model_validator

from launcher.errors import Problem, SettingsError
from launcher.settings.sizes import format_size
from launcher.tuning.results import SCHEMA, Run
from launcher.tuning.search import Comparison
from launcher.tuning.soak import PressureStep

_MAX_FILE_BYTES = 256 * 2**20
_FIX = "Name a file from `launch bench --output`, `soak --output` or `tune --results`."


class _Stored(BaseModel):
    """A part of the JSON document. Keys that nothing draws are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)


class MemoryPoint(_Stored):
    label: str
    seconds: float
    footprint_bytes: int


class Details(_Stored):
    """What is particular to a search or a soak."""

    best: str | None = None  # the label of a search's winner; a sweep has none
    confirmed: bool = False
    within_limit: bool = True
    comparisons: list[Comparison] | None = None  # release 0.1.0 did not record them
    steps: list[PressureStep] = []
    faults: list[str] = []
    interrupted: bool = False


class SavedResult(_Stored):
    """The document that `Result.document` returns, from this release or an earlier one."""

    kind: Literal["bench", "tune", "soak"]
    created: str
    command: str
    versions: dict[str, str]
    # These three are None for a server that was measured by its URL.
    model: str | None = Field(None, validation_alias=AliasPath("plan", "model", "name"))
    hardware: str | None = Field(None, validation_alias=AliasPath("plan", "hardware", "name"))
    budget_bytes: int | None = Field(None, validation_alias=AliasPath("plan", "budget", "bytes"))
    runs: list[Run]
    memory: list[MemoryPoint]
    details: Details

    @model_validator(mode="after")
    def _check_winner(self) -> Self:
        measured = [run.label for run in self.runs if run.rounds]
        if self.details.best is not None and self.details.best not in measured:
            raise ValueError("its winner is not among its runs")
        return self

    @property
    def setup(self) -> str:
        """One line that says what was measured."""
        if self.budget_bytes is None:
            return "A server that was already running"
        return f"{self.model} on {self.hardware}, budget {format_size(self.budget_bytes)}"

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


def read_result(path: Path) -> SavedResult:
    """Read a result from its file, or raise a SettingsError that says why it is not one."""

    def refuse(message: str) -> SettingsError:
        return SettingsError(Problem(str(path), "", message))

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise refuse(f"it is over {format_size(_MAX_FILE_BYTES)}. {_FIX}")
        document = json.loads(data)
    except OSError as error:
        raise refuse(f"cannot read it: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError):
        raise refuse(f"it is not complete JSON. {_FIX}") from None
    if not isinstance(document, dict) or "runs" not in document:
        raise refuse(f"it holds no measurements. {_FIX}")
    if document.get("schema") != SCHEMA:
        raise refuse(f"this release reads results of schema {SCHEMA}. Upgrade mlx-launcher.")
    try:
        return SavedResult.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the top"
        raise refuse(f"it is damaged at {where} ({fault['msg']}). Measure again.") from None
