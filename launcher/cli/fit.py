"""`launch fit`: tabulate which models fit on which machines."""

import json
from collections.abc import Iterator
from typing import Any

import click

from launcher.cli.options import (
    WEIGHT_BITS,
    PlanCommand,
    gather_planner,
    given_value,
    json_option,
    profile_names,
)

_LINE_WIDTH = 100


class _FitCommand(PlanCommand):
    """Takes models as arguments and a repeatable --profile, in place of the usual flags."""

    left_out = ("profile", "only", "model.name")


def _parse_bits(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    return [int(WEIGHT_BITS.convert(part.strip(), option, context)) for part in parts]


@click.command(cls=_FitCommand, epilog="Example: launch fit Qwen/Qwen3-30B-A3B --bits 4,8")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--bits",
    callback=_parse_bits,
    metavar="N,...",
    help="Size each model as if mlx-lm had quantized it to these bits.",
)
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    metavar="NAME",
    shell_complete=profile_names,
    help="A machine to plan for; repeat it for several. Default: every shipped profile.",
)
@json_option
def fit(models: tuple[str, ...], bits: list[int], profiles: tuple[str, ...], as_json: bool) -> None:
    """Print the longest context that each model gets on each machine. No weights are read."""
    from launcher.reports.fit import fit_report

    if given_value("model.name"):
        raise click.UsageError("Name the models as arguments, not with --model.")
    names = [*filter(None, [given_value("profile")]), *profiles]
    document = fit_report(gather_planner(), models, bits, names)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        _print_survey(document)


def _print_survey(document: dict[str, Any]) -> None:
    """Print a row for each machine and a column for each model, in several tables if too wide."""
    from launcher.cli.render import print_table
    from launcher.settings.sizes import format_size

    machines = document["machines"]
    models = document["models"]
    budgets = [machine["budget_bytes"] for machine in machines]
    label_columns = [
        ["\n\nProfile", *(machine["profile"] for machine in machines)],
        ["\n\nBudget", *(format_size(budget) if budget else "" for budget in budgets)],
    ]
    columns = [
        [
            f"{_short_name(model['name'], models)}\n{model['quantization'] or model['dtype']}\n"
            + format_size(model["weights_bytes"]),
            *map(_format_cell, model["machines"]),
        ]
        for model in models
        if model["servable"]
    ]
    for column_group in _split_columns(
        columns, _LINE_WIDTH - sum(map(_column_width, label_columns))
    ):
        headers, *rows = zip(*label_columns, *column_group, strict=True)
        print_table(headers, rows, right=range(1, len(headers)))
        print()
    if columns:
        print("Each cell is the longest context in tokens, for one request; - does not fit.")
    for problem in dict.fromkeys(cell["problem"] for model in models for cell in model["machines"]):
        if problem:
            print(problem)


def _format_cell(cell: dict[str, Any]) -> str:
    if cell["fits"]:
        return f"{cell['max_context']:,}"
    return "see below" if cell["problem"] else "-"


def _short_name(name: str, models: list[dict[str, Any]]) -> str:
    """Return the last part of a model's name, unless another model has the same last part."""
    last_part = name.rpartition("/")[2]
    namesakes = {model["name"] for model in models if model["name"].rpartition("/")[2] == last_part}
    return last_part if len(namesakes) == 1 else name


def _column_width(column: list[str]) -> int:
    return 2 + max(len(line) for cell in column for line in cell.split("\n"))


def _split_columns(columns: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    """Yield groups of consecutive columns that each fit in `width` characters."""
    group: list[list[str]] = []
    for column in columns:
        if group and sum(map(_column_width, [*group, column])) > width:
            yield group
            group = []
        group.append(column)
    if group:
        yield group
