"""Load profiles. A profile holds settings for one kind of machine, and may extend one parent."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictStr, ValidationError

from launcher.errors import Problem, SettingsError, did_you_mean
from launcher.installation import INSTALL_ROOT
from launcher.settings import value_types
from launcher.settings.declarations import DECLARATIONS, SECRETS
from launcher.settings.documents import read_document
from launcher.settings.layers import Layer, parse_layer
from launcher.settings.masking import is_secret_name, mask_text, mask_value
from launcher.settings.sizes import MIB

SHIPPED_FOLDER = INSTALL_ROOT / "profiles"
MAX_ANCESTORS = 32

_GigabytesPerSecond = Annotated[float, Field(ge=1, le=10**5, strict=True)]
_HEADER_FIXES = {
    "extends": "Use one shipped profile's name, or one path.",
    "format": "This release reads format 1. Upgrade mlx-launcher.",
    **{name: f"Write it as a table: [{name}]." for name in ("hardware", "requires", "evidence")},
    "hardware.bandwidth": 'Use GB/s as a number, or a chip such as "M4 Max".',
    **dict.fromkeys(
        ("hardware.memory", "hardware.pool"), 'Use a size with a unit, such as "80GiB".'
    ),
}


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class DeclaredHardware(_Table):
    """The machine that a profile is for. A child's keys replace its parent's."""

    family: Literal["m-series", "gb10", "strix-halo", "cuda", "cpu"] | None = None
    name: value_types.Text | None = None
    memory: Annotated[value_types.Size, Field(ge=MIB)] | None = Field(
        default=None, description="Device memory."
    )
    pool: Annotated[value_types.Size, Field(ge=MIB)] | None = Field(
        default=None, description="What the GPU may use, if that is less than all of `memory`."
    )
    bandwidth: _GigabytesPerSecond | StrictStr | None = Field(
        default=None, description="For the estimate of speed: GB/s, or a chip such as M4 Max."
    )


class Requirements(_Table):
    """What `launch check` demands of the profile's model."""

    context: value_types.Count | None = Field(default=None, description="Tokens in each request.")
    concurrency: value_types.Count | None = Field(
        default=None, description="Such requests at once."
    )


class Header(_Table):
    """Everything in a profile that is not a setting."""

    format: Literal[1] = 1
    description: str = ""
    extends: value_types.Text | None = Field(
        default=None, description="A shipped profile's name, or a path."
    )
    basis: Literal["measured", "reported", "chosen"] = "chosen"
    hardware: DeclaredHardware = Field(default_factory=DeclaredHardware)
    requires: Requirements = Field(default_factory=Requirements)
    evidence: dict[str, Any] = Field(default_factory=dict, description="Left by `launch tune`.")


@dataclass(frozen=True)
class Profile:
    """A loaded profile file: its header, its settings as a layer, and the profile it extends."""

    path: Path
    header: Header
    layer: Layer
    parent: "Profile | None"

    @property
    def shipped(self) -> bool:
        return _is_shipped(self.path)

    @property
    def name(self) -> str:
        return self.path.stem if self.shipped else str(self.path)

    @property
    def chain(self) -> list["Profile"]:
        """The profile's ancestors, root first, followed by the profile itself."""
        return [*(self.parent.chain if self.parent else []), self]

    def masked_text(self) -> str:
        """Return the file's text, with its comments and without its secrets."""
        secrets = [self.layer[secret.key].value for secret in SECRETS if secret.key in self.layer]
        return mask_text(self.path.read_text("utf-8-sig"), secrets)

    @property
    def hardware(self) -> DeclaredHardware:
        """The [hardware] table, merged over those of the ancestors."""
        declared = self.header.hardware.model_dump(exclude_none=True)
        if "memory" in declared:
            declared.setdefault(
                "pool", None
            )  # a parent's pool size is only valid for its memory size
        if declared.keys() & {"family", "name"}:
            declared.setdefault("bandwidth", None)  # it is another machine than the parent's
        return (self.parent.hardware if self.parent else DeclaredHardware()).model_copy(
            update=declared
        )

    @property
    def requires(self) -> Requirements:
        """The [requires] table, merged over those of the ancestors."""
        declared = self.header.requires.model_dump(exclude_none=True)
        return (self.parent.requires if self.parent else Requirements()).model_copy(update=declared)


@cache
def shipped_profiles() -> dict[str, Profile]:
    return {path.stem: _load(path, ()) for path in sorted(SHIPPED_FOLDER.glob("*.toml"))}


def load_profile(
    name: str, where: str = "--profile", folder: Path = Path(), key: str = ""
) -> Profile:
    """Load a shipped profile by name, or any profile by path."""
    return _load(_locate(name, folder, where, key), ())


def profile_layers(chosen: Profile, detected: Profile) -> tuple[list[Layer], bool]:
    """Return the layers of the `chosen` profile, and whether it is meant for other hardware.

    `detected` is the shipped profile that matches this machine. If `chosen` extends a shipped
    profile for other hardware, the per-machine settings come from `detected` instead. If `chosen`
    extends no shipped profile, it is applied on top of `detected`.
    """
    shipped = [profile for profile in chosen.chain if profile.shipped]
    if shipped and shipped[-1].name in {profile.name for profile in detected.chain}:
        return [profile.layer for profile in chosen.chain], False

    def select(profile: Profile, per_machine: bool) -> Layer:
        items = profile.layer.items()
        return {
            key: origin
            for key, origin in items
            if DECLARATIONS[key].option.per_machine == per_machine
        }

    layers = [select(profile, True) if shipped else profile.layer for profile in detected.chain]
    layers += [
        select(profile, False) if profile.shipped else profile.layer for profile in chosen.chain
    ]
    is_foreign = bool(shipped) or chosen.hardware.family not in (None, detected.hardware.family)
    return layers, is_foreign


def _is_shipped(path: Path) -> bool:
    return path.resolve().parent == SHIPPED_FOLDER


def _locate(name: str, folder: Path, where: str, key: str) -> Path:
    """Return the file for a shipped profile's name, or for a path with or without `.toml`."""
    shipped = {path.stem: path for path in SHIPPED_FOLDER.glob("*.toml")}
    if name.strip().lower() in shipped:
        return shipped[name.strip().lower()]
    path = folder / os.path.expanduser(name)
    for candidate in (path, Path(f"{path}.toml")):
        if os.path.isfile(candidate):
            return candidate
    if os.path.isdir(path):
        raise SettingsError(Problem(where, key, f"{name!r} is a folder. Name a .toml file in it."))
    hint = (
        did_you_mean(name.lower(), [*shipped, *map(str, folder.glob("profiles/*.toml"))])
        or " `launch profiles` lists the shipped ones."
    )
    raise SettingsError(Problem(where, key, f"{name!r} is no shipped profile and no file.{hint}"))


def _load(path: Path, children: tuple[Path, ...]) -> Profile:
    """Load a profile and its ancestors. `children`, which extend it, serve to detect cycles."""
    if path.resolve() in [child.resolve() for child in children] or len(children) > MAX_ANCESTORS:
        chain = " -> ".join(link.name for link in (*children, path))
        message = f"the profiles form a cycle, or too long a chain: {chain}. Remove one `extends`."
        raise SettingsError(Problem(str(children[-1]), "extends", message))
    document = read_document(path)
    where = f"profiles/{path.name}" if _is_shipped(path) else str(path)
    header_values = {
        key: raw for key, raw in document.items() if key.partition(".")[0] in Header.model_fields
    }
    entries = [(key, raw, where) for key, raw in document.items() if key not in header_values]
    header, problems = _parse_header(header_values, where)
    problems += _settings_in_evidence(header_values, where)
    layer = {}
    parent = None
    try:
        layer = parse_layer("profile", entries, folder=path.parent, shipped=_is_shipped(path))
    except SettingsError as error:
        problems += [_with_header_hint(problem) for problem in error.problems]
    try:
        if header.extends:
            parent = _load(
                _locate(header.extends, path.parent, where, "extends"), (*children, path)
            )
    except SettingsError as error:
        problems += error.problems
    if problems:
        raise SettingsError(*problems)
    return Profile(path, header, layer, parent)


def _settings_in_evidence(header_values: dict[str, Any], where: str) -> list[Problem]:
    """Report settings that were appended to a tuned profile by mistake.

    Such a file ends in [evidence], which accepts any key, so they would be silently ignored.
    """
    message = "a setting has no effect in [evidence]. Move it to its own table."
    return [
        Problem(where, key, message)
        for key in header_values
        if key.startswith("evidence.")
        and (key.removeprefix("evidence.") in DECLARATIONS or is_secret_name(key))
    ]


def _with_header_hint(problem: Problem) -> Problem:
    """Improve the "unknown setting" error for a misspelled `extends`, or one below a [table]."""
    if problem.key.endswith(".extends"):
        return Problem(problem.where, problem.key, "move `extends` above the first [table].")
    if "." not in problem.key and (hint := did_you_mean(problem.key, ["extends", "description"])):
        return Problem(problem.where, problem.key, f"unknown key.{hint}")
    return problem


def _parse_header(header_values: dict[str, Any], where: str) -> tuple[Header, list[Problem]]:
    """Validate the header's values. If any is invalid, return a default header and the problems."""
    nested: dict[str, Any] = {}
    for key, value in header_values.items():
        table, _, name = key.partition(".")
        if name and isinstance(nested.setdefault(table, {}), dict):
            nested[table][name] = str(value).lower() if key == "hardware.family" else value
        else:
            nested[table] = value
    try:
        return Header(**nested), []
    except ValidationError as error:
        problems = []
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"][:2]))
            fix = _HEADER_FIXES.get(key, f"{fault['msg']}.")
            message = f"{str(mask_value(fault['input']))[:80]!r} is not valid. {fix}"
            if fault["type"] == "extra_forbidden":
                is_hardware = key.startswith("hardware.")
                known = (DeclaredHardware if is_hardware else Requirements).model_fields
                message = f"unknown key.{did_you_mean(str(fault['loc'][-1]), known)}"
            problems.append(Problem(where, key, message))
        return Header(), list(dict.fromkeys(problems))  # a union fails once for each member
