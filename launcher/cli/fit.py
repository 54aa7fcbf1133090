"""`launch fit`."""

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
    """It takes its models as arguments, and any number of profiles."""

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
    from launcher.reports.fit import survey

    if given_value("model.name"):
        raise click.UsageError("Name the models as arguments, not with --model.")
    names = [*filter(None, [given_value("profile")]), *profiles]
    document = survey(gather_planner(), models, bits, names)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        _print(document)


def _print(document: dict[str, Any]) -> None:
    from launcher.cli.render import print_table
    from launcher.settings.sizes import format_size

    machines, models = document["machines"], document["models"]
    left = [
        ["\n\nProfile", *(each["profile"] for each in machines)],
        ["\n\nBudget", *(format_size(b) if (b := m["budget_bytes"]) else "" for m in machines)],
    ]
    columns = [
        [
            f"{_short(model['name'], models)}\n{model['quantization'] or model['dtype']}\n"
            + format_size(model["weights_bytes"]),
            *map(_cell, model["machines"]),
        ]
        for model in models
        if model["servable"]
    ]
    for block in _blocks(columns, _LINE_WIDTH - sum(map(_width, left))):
        headers, *rows = zip(*left, *block, strict=True)
        print_table(headers, rows, right=range(1, len(headers)))
        print()
    if columns:
        print("Each cell is the longest context in tokens, for one request; - does not fit.")
    for problem in dict.fromkeys(c["problem"] for model in models for c in model["machines"]):
        if problem:
            print(problem)


def _cell(cell: dict[str, Any]) -> str:
    return f"{cell['max_context']:,}" if cell["fits"] else "see below" if cell["problem"] else "-"


def _short(name: str, models: list[dict[str, Any]]) -> str:
    """The last part of a name, where that tells it from the others."""
    last = name.rpartition("/")[2]
    alike = {each["name"] for each in models if each["name"].rpartition("/")[2] == last}
    return last if len(alike) == 1 else name


def _width(column: list[str]) -> int:
    return 2 + max(len(line) for cell in column for line in cell.split("\n"))


def _blocks(columns: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    block: list[list[str]] = []
    for column in columns:
        if block and sum(map(_width, [*block, column])) > width:
            yield block
            block = []
        block.append(column)
    if block:
        yield block
