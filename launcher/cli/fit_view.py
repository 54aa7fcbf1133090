"""Print the documents of `launch fit`: a table of models and machines, or the ranked list."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from launcher.cli.render import print_table
from launcher.cli.speed_view import describe_rate, format_rate
from launcher.reports.shortlist import AGENT_CONTEXT, GOOD_TOKENS_PER_S
from launcher.settings.sizes import format_size

_LINE_WIDTH = 100
_ESTIMATE = (
    "tok/s is an estimate for one request, from the memory's bandwidth and measurements on\n"
    "other machines. `launch explain MODEL` shows how it is made, and `launch bench` measures."
)
_NO_ESTIMATE = "A chip of unknown bandwidth has no estimate. Give its GB/s with --chip."
_VISION_OFF = "* Vision is off, so the model sees no images. `launch explain MODEL` says why."


def print_survey(document: dict[str, Any]) -> None:
    """Print a row for each machine and a column for each model, in several tables if too wide."""
    here = document["here"]
    models = document["models"]
    machines = [*([here | {"profile": "this machine"}] if here else []), *document["machines"]]
    budgets = [machine["budget_bytes"] for machine in machines]
    label_columns = [
        ["\n\n\nProfile", *(machine["profile"] for machine in machines)],
        ["\n\n\nChip", *(machine["chip"] or "" for machine in machines)],
        ["\n\n\nBudget", *(format_size(budget) if budget else "" for budget in budgets)],
    ]
    columns = [_model_column(model, models) for model in models if model["servable"]]
    for column_group in _split_columns(
        columns, _LINE_WIDTH - sum(map(_column_width, label_columns))
    ):
        headers, *rows = zip(*label_columns, *column_group, strict=True)
        print_table(headers, rows, right=range(2, len(headers)))
        print()
    if columns:
        print(f"Context is the most tokens for one request; - does not fit.\n{_ESTIMATE}")
    _print_notes([cell for model in models for cell in _cells(model)])
    if here and columns:
        print(f"\nOn this machine, {here['name']}:")
        for model in filter(lambda model: model["servable"], models):
            precision = model["quantization"] or model["dtype"]
            print(f"{model['name']} ({precision}) {_describe_cell(model['here'])}.")


def print_shortlist(document: dict[str, Any]) -> None:
    """Print the ranked models for one machine, and the command that serves the first."""
    machine = document["machine"]
    models = document["models"]
    budget = f", budget {format_size(machine['budget_bytes'])}"
    chip = f" ({machine['chip']})" if (machine["chip"] or "") not in machine["name"] else ""
    print(f"Models for {machine['name']}{chip}{budget}. The list is dated {document['date']}.\n")

    def row(model: dict[str, Any]) -> tuple[str | Text, ...]:
        return (
            model["name"],
            format_size(model["weights_bytes"]),
            _format_context(model) if model["fits"] else "-",
            _format_speed(model),
            Text(model["verdict"], "green" if model["verdict"] == "good" else ""),
        )

    print_table(["Model", "Weights", "Context", "tok/s", "Verdict"], map(row, models), [1, 2, 3])
    print(
        f"\nGood is {AGENT_CONTEXT:,} tokens of context and {GOOD_TOKENS_PER_S} tok/s, as a coding "
        "agent needs.\nGood models are listed with the most capable first, and slow ones by speed."
    )
    print(_NO_ESTIMATE if models[0]["verdict"] == "fits" else _ESTIMATE)
    if machine["backend"] == "cpu":
        print("These run on the CPU, where an agent's first long prompt can take many minutes.")
    _print_notes(models)
    best = models[0]
    if not best["fits"]:
        print("\nNone of these fits. Raise the budget, or try another: launch fit MODEL")
        return
    caveat = "" if best["verdict"] in ("good", "fits") else "None is good here. "
    print(f"\n{caveat}{best['name']} {_describe_cell(best)}.")
    print(f"{best['about']} To download and serve it:\n  launch serve {best['name']}")


def _cells(model: dict[str, Any]) -> list[dict[str, Any]]:
    return [*filter(None, [model["here"]]), *model["machines"]]


def _describe_cell(cell: dict[str, Any]) -> str:
    if not cell["fits"]:
        return "cannot be served" if cell["problem"] else "does not fit"
    speed = f", at {describe_rate(cell['speed'])}" if cell["speed"] else ""
    images = ""
    if (num_pixels := cell["max_image_pixels"]) is not None:
        images = f" and images of {num_pixels:,} pixels" if num_pixels else " and no vision"
    return f"fits with {cell['max_context']:,} tokens of context{images}{speed}"


def _print_notes(cells: list[dict[str, Any]]) -> None:
    if any(cell["max_image_pixels"] == 0 for cell in cells):
        print(_VISION_OFF)
    for problem in filter(None, dict.fromkeys(cell["problem"] for cell in cells)):
        print(problem)


def _model_column(model: dict[str, Any], models: list[dict[str, Any]]) -> list[str]:
    """Return a model's header and cells. Each cell has a context and a speed, both aligned."""
    cells = _cells(model)
    rates = list(map(_format_speed, cells))
    width = max(map(len, ["tok/s", *rates]))
    header = (
        f"{_short_name(model['name'], models)}\n{model['quantization'] or model['dtype']}\n"
        f"{format_size(model['weights_bytes'])}\nContext  {'tok/s':>{width}}"
    )
    pairs = zip(map(_format_context, cells), rates, strict=True)
    return [header, *(f"{context}  {rate:>{width}}" for context, rate in pairs)]


def _format_speed(cell: dict[str, Any]) -> str:
    """Return the estimate. A model that fits may have none, as an embedding model does."""
    if cell["speed"]:
        return format_rate(cell["speed"])
    return "n/a" if cell["fits"] else "-"


def _format_context(cell: dict[str, Any]) -> str:
    if cell["fits"]:
        return f"{'*' if cell['max_image_pixels'] == 0 else ''}{cell['max_context']:,}"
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
