"""Generate a click option for each setting, group them in --help, and collect their values."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.settings.config import is_config_path
from launcher.settings.declarations import DECLARATIONS, Declaration
from launcher.settings.profiles import SHIPPED_FOLDER

if TYPE_CHECKING:
    from launcher.planner import Planner

WEIGHT_BITS = click.Choice(
    ["2", "3", "4", "5", "6", "8"]
)  # what MLX's affine quantization supports

_SOURCES = "Sources"
_TITLES = {
    "kv": "KV cache",
    "mlx": "MLX",
    "cuda": "CUDA",
    "fast": "Fast paths",
    "defaults": "Defaults for requests",
}
# Repeating one of these flags adds to its list.
_LIST_KEYS = ("server.cors_origins", "server.allowed_hosts", "media.allowed_hosts")
_COMMON_KEYS = (
    *("profile", "config", "model.name", "memory.utilization", "memory.budget_gib"),
    *("kv.max_context", "kv.bits", "batch.parallel", "server.port"),
)
_SEVERAL_MODELS = "To serve several, give each a table under [models] in a config file."
# Flags that may not be given twice, each with advice. For other flags the last value wins, but for
# these that would silently drop something that the user asked for.
_GIVEN_ONCE = {
    "model.name": _SEVERAL_MODELS,
    "model.adapter": _SEVERAL_MODELS,
    "model.draft": "A model has one draft model.",
    "profile": "To combine two, let one name the other in `extends`.",
    "config": "To combine two, name one with --profile.",
    "only": "Leave it out to take all of [models].",
    "server.api_key": "A server has one key.",
    "cluster.key": "A cluster has one key.",
    "cluster.nodes": "List all nodes in one, with commas between.",
}


class PlanOption(click.Option):
    """An option whose value is an input to the plan, not an argument of the command's function.

    Values are collected in click's shared `context.meta`, so a flag works both before and after the
    command's name.
    """

    def __init__(self, flags: list[str], key: str, group: str, **attributes: Any) -> None:
        name = key.replace(".", "__")
        attributes["multiple"] = key in (*_LIST_KEYS, *_GIVEN_ONCE)
        super().__init__(
            [*flags, name], default=None, expose_value=False, callback=self._collect, **attributes
        )
        self.key = key
        self.group = group

    def _collect(self, context: click.Context, _: click.Parameter, value: Any) -> None:
        """Record the value if it was given on the command line."""
        source = context.get_parameter_source(self.name or "")
        if source is not click.core.ParameterSource.COMMANDLINE:
            return
        collected = context.meta.setdefault(__name__, {})
        if not self.multiple:
            collected[self.key] = value
            return
        values = [collected[self.key], *value] if self.key in collected else value
        if self.key in _GIVEN_ONCE and len(set(values)) > 1 and not context.resilient_parsing:
            raise click.UsageError(f"{self.opts[0]} is given twice. {_GIVEN_ONCE[self.key]}")
        collected[self.key] = ",".join(values) if self.key in _LIST_KEYS else values[0]


class PlanCommand(click.Command):
    """A command that accepts a flag for every setting, except a flag that it defines itself."""

    left_out: tuple[str, ...] = ()  # keys that get no generated flag in this command

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = [*_source_options(), *map(_setting_option, DECLARATIONS.values())]
        own_flags = {flag for parameter in self.params for flag in parameter.opts}
        self.params += [
            option
            for option in options
            if option.key not in self.left_out and own_flags.isdisjoint(option.opts)
        ]

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options in --help by group, with the command's own options first.

        Only `launch serve` lists every setting. Other commands list the few that most users need.
        """
        if isinstance(self, click.Group):
            self.format_commands(context, formatter)
        groups = defaultdict(list)
        parameters = self.get_params(context)
        rare = [
            parameter
            for parameter in parameters
            if isinstance(parameter, PlanOption) and parameter.key not in _COMMON_KEYS
        ]
        is_brief = self.name != "serve" and len(rare) > len(_COMMON_KEYS)
        for parameter in sorted(parameters, key=lambda param: isinstance(param, PlanOption)):
            if not isinstance(parameter, click.Option) or (is_brief and parameter in rare):
                continue
            title = getattr(parameter, "group", "Options")
            if is_brief and title != "Options":
                title = "Common settings (`launch serve --help` lists all)"
            if record := parameter.get_help_record(context):
                groups[title].append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def given_value(key: str) -> Any:
    """Return the raw value that the command line gave for a PlanOption's key, or None."""
    return click.get_current_context().meta.get(__name__, {}).get(key)


def gather_planner(
    *, simulate: bool = False, profile: str | None = None, model: str | None = None
) -> "Planner":
    """Return a planner for the current command's flags. `model` is a positional MODEL argument."""
    from launcher.planner import Planner

    flags = dict(click.get_current_context().meta.get(__name__, {}))
    profile_flag = flags.pop("profile", None)
    config = flags.pop("config", None)
    no_config = flags.pop("no_config", None)
    only = flags.pop("only", None)
    if model is not None and flags.setdefault("model.name", model) != model:
        raise click.UsageError(
            f"Name the model once: as an argument, or with --model. {_SEVERAL_MODELS}"
        )
    return Planner.gather(
        flags,
        profile=profile or profile_flag,
        config=config,
        discover_config=not no_config,
        simulated=simulate,
        only=only,
    )


def one_model(planner: "Planner") -> "Planner":
    """Narrow a planner for a command that handles one model. With [models], pick the default."""
    planner.check_no_cluster()
    tables = planner.tables()
    if planner.only or not tables:
        return planner
    name = next(table.name for table in tables if table.default)
    click.echo(f"Using only {name}, the default of [models]. --only NAME picks another.", err=True)
    return replace(planner, only=name)


def check_not_config(output: Path) -> None:
    """Refuse to write a result or a profile where a config file is expected."""
    named = given_value("config")
    is_named = named and real_path(Path(named)) == real_path(output)
    if is_named or is_config_path(output, os.environ):
        raise click.UsageError(
            f"{output} is read as a config file, and this is not one. Choose another name."
        )


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path.expanduser()))  # Path.resolve raises on a loop of links


def path_option(*flags: str, help: str, required: bool = False) -> Callable[[Any], Any]:
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(*flags, type=kind, help=help, required=required, metavar="FILE")


simulate_option = click.option(
    "--simulate", is_flag=True, help="Plan for the profile's [hardware], not for this machine."
)


def _parse_chip(text: str) -> float | str:
    """Parse a bandwidth in GB/s. Any other text is the name of a chip."""
    match = re.fullmatch(r"(-?[\d.]+) *(gb/s)?", text.strip().lower())
    if match and not 1 <= float(match[1]) <= 10**5:
        raise ValueError("a bandwidth is in GB/s, from 1 to 100000.")
    return float(match[1]) if match else text


chip_option = click.option(
    "--chip",
    type=_parse_chip,
    metavar="NAME|GB/S",
    help='Estimate speed for this chip, such as "M4 Max", or for this memory bandwidth.',
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def profile_names(_: click.Context, __: click.Parameter, prefix: str) -> list[str]:
    """Complete a shipped profile's name in the shell."""
    return sorted(
        path.stem for path in SHIPPED_FOLDER.glob("*.toml") if path.stem.startswith(prefix)
    )


def _source_options() -> list[PlanOption]:
    """Return the options that choose where settings come from."""
    profile_help = "A shipped profile, or a file. Without it, the machine picks one."
    config_help = "A file of settings, in place of ./launch.toml."
    only_help = "Take one of the [models] alone, with its own settings and the whole budget."
    return [
        PlanOption(
            ["--profile"],
            "profile",
            _SOURCES,
            metavar="NAME",
            help=profile_help,
            shell_complete=profile_names,
        ),
        PlanOption(
            ["--config"], "config", _SOURCES, type=click.Path(), metavar="FILE", help=config_help
        ),
        PlanOption(
            ["--no-config"], "no_config", _SOURCES, is_flag=True, help="Look for no config file."
        ),
        PlanOption(["--only"], "only", _SOURCES, metavar="NAME", help=only_help),
    ]


def _setting_option(declaration: Declaration) -> PlanOption:
    section = declaration.key.partition(".")[0]
    option = declaration.option
    title = _TITLES.get(section, section.replace("_", " ").capitalize())
    default = f" Default: {declaration.default_text}." if declaration.default_text else ""
    metavar = declaration.expects.metavar or None
    return PlanOption(
        declaration.flags, declaration.key, title, metavar=metavar, help=option.help + default
    )
