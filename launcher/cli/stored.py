"""`launch list` and `launch rm`: the models on this machine."""

import json
import os
import sys
from typing import Any

import click

from launcher.cli.options import PlanCommand, gather_planner, given_value, json_option
from launcher.errors import LaunchError


class _ListCommand(PlanCommand):
    """Takes the settings that decide whether a model fits, and none that chooses one."""

    left_out = ("only", "model.name", "model.revision", "model.draft", "model.adapter")


@click.command("list", cls=_ListCommand)
@json_option
def list_models(as_json: bool) -> None:
    """List the models on this machine, with their size and whether each fits."""
    from launcher.reports.stored import stored_report

    planner = gather_planner()
    document = stored_report(planner)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    elif document["models"]:
        _print_models(document["models"])
    else:
        click.echo("There are no models here yet. `launch fit` suggests some.", err=True)


def _print_models(models: list[dict[str, Any]]) -> None:
    from launcher.cli.render import print_table
    from launcher.settings.sizes import format_size

    def row(model: dict[str, Any]) -> tuple[str, ...]:
        return (
            model["name"],
            " ".join([(model["commit"] or "")[:7], *model["refs"]]),
            format_size(model["size_bytes"]),
            model["precision"] or "",
            _format_fit(model) + ("; in use" if model["used_by"] else ""),
        )

    print_table(["Model", "Revision", "Size", "Runs as", "Fits"], map(row, models), right=[2])
    if problems := dict.fromkeys(filter(None, (model["problem"] for model in models))):
        click.echo("\n" + "\n".join(problems))


def _format_fit(model: dict[str, Any]) -> str:
    if not model["complete"]:
        return "partly downloaded"
    if model["problem"]:
        return "see below"
    return f"yes, {model['max_context']:,} tokens" if model["fits"] else "no"


@click.command("rm", epilog="Example: launch rm Qwen/Qwen3-8B")
@click.argument("model")
@click.option("--revision", help="Remove only this branch, tag or commit. Default: all of them.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def remove(model: str, revision: str | None, yes: bool) -> None:
    """Remove a downloaded model from the disk. Other programs that share the cache lose it too."""
    from launcher.checkpoint import converted
    from launcher.checkpoint.inventory import plan_removal
    from launcher.instances import users_of
    from launcher.settings.sizes import format_size

    def check_unused() -> None:
        for instance in users_of(removal.folders, os.environ):
            raise LaunchError(f"{model} is in use by launch ({instance.label}). Stop that first.")

    if model.startswith(("/", ".", "~")):
        raise click.UsageError(f"{model} is a folder of your own. Name a model from `launch list`.")
    converted.clear_unfinished()
    revision = revision or given_value("model.revision")  # it may stand before the command
    removal = plan_removal(model, revision)
    check_unused()
    subject = f"revision {revision} of {model}" if revision else model
    size = format_size(removal.size_bytes)
    if not yes:
        if not sys.stdin.isatty():
            raise click.UsageError("There is no terminal in which to ask. Add --yes.")
        click.confirm(f"Remove {subject} ({size})?", abort=True, err=True)
        check_unused()  # the question may have waited for long
    removal.execute()
    click.echo(f"Removed {subject}, which frees {size}.", err=True)
