"""The options that come from the settings' declarations, and help that groups them."""

import os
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

WEIGHT_BITS = click.Choice(["2", "3", "4", "5", "6", "8"])  # those of MLX's affine format

_SOURCES = "Sources"
_TITLES = {"kv": "KV cache", "mlx": "MLX", "cuda": "CUDA", "fast": "Fast paths"}
_LISTS = ("server.cors_origins", "server.allowed_hosts")  # repeating the flag adds to them
_SEVERAL_MODELS = "To serve several, give each a table under [models] in a config file."
# For other flags the last value wins, as usual. Here that would drop something that was asked for.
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
    """Its value is collected for the plan, whether it comes before or after the command's name."""

    def __init__(self, flags: list[str], key: str, group: str, **attributes: Any) -> None:
        name = key.replace(".", "__")
        attributes["multiple"] = key in (*_LISTS, *_GIVEN_ONCE)
        super().__init__(
            [*flags, name], default=None, expose_value=False, callback=self._collect, **attributes
        )
        self.key, self.group = key, group

    def _collect(self, context: click.Context, _: click.Parameter, value: Any) -> None:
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
        collected[self.key] = ",".join(values) if self.key in _LISTS else values[0]


class PlanCommand(click.Command):
    """A command that takes every setting."""

    left_out: tuple[str, ...] = ()  # the keys that it takes in a way of its own

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = [*_source_options(), *map(_setting_option, DECLARATIONS.values())]
        self.params += [option for option in options if option.key not in self.left_out]

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        if isinstance(self, click.Group):
            self.format_commands(context, formatter)
        groups = defaultdict(list)
        for parameter in sorted(self.get_params(context), key=lambda p: isinstance(p, PlanOption)):
            if isinstance(parameter, click.Option) and (
                record := parameter.get_help_record(context)
            ):
                groups[getattr(parameter, "group", "Options")].append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def given_value(key: str) -> Any:
    return click.get_current_context().meta.get(__name__, {}).get(key)


def gather_planner(
    *, simulate: bool = False, profile: str | None = None, model: str | None = None
) -> "Planner":
    from launcher.planner import Planner

    given = dict(click.get_current_context().meta.get(__name__, {}))
    named, config, no_config = (given.pop(key, None) for key in ("profile", "config", "no_config"))
    only = given.pop("only", None)
    if model is not None and given.setdefault("model.name", model) != model:
        raise click.UsageError(
            f"Name the model once: as an argument, or with --model. {_SEVERAL_MODELS}"
        )
    return Planner.gather(
        given,
        profile=profile or named,
        config=config,
        discover_config=not no_config,
        simulated=simulate,
        only=only,
    )


def one_model(planner: "Planner") -> "Planner":
    """For a command that works on one model: of several, it takes the default and says so."""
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
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def profile_names(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    return sorted(p.stem for p in SHIPPED_FOLDER.glob("*.toml") if p.stem.startswith(start))


def _source_options() -> list[PlanOption]:
    profile = "A shipped profile, or a file. Without it, the machine picks one."
    config = "A file of settings, in place of ./launch.toml."
    only = "Take one of the [models] alone, with its own settings and the whole budget."
    return [
        PlanOption(
            ["--profile"],
            "profile",
            _SOURCES,
            metavar="NAME",
            help=profile,
            shell_complete=profile_names,
        ),
        PlanOption(
            ["--config"], "config", _SOURCES, type=click.Path(), metavar="FILE", help=config
        ),
        PlanOption(
            ["--no-config"], "no_config", _SOURCES, is_flag=True, help="Look for no config file."
        ),
        PlanOption(["--only"], "only", _SOURCES, metavar="NAME", help=only),
    ]


def _setting_option(declaration: Declaration) -> PlanOption:
    section, option = declaration.key.partition(".")[0], declaration.option
    title = _TITLES.get(section, section.replace("_", " ").capitalize())
    default = f" Default: {declaration.default_text}." if declaration.default_text else ""
    metavar = declaration.expects.metavar or None
    return PlanOption(
        declaration.flags, declaration.key, title, metavar=metavar, help=option.help + default
    )
