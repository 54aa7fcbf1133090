"""Print a plan for people: the short announcement at start-up, and `launch explain`."""

import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from launcher.errors import LaunchError
from launcher.planner import Planner
from launcher.planning.plan import Plan
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.sizes import format_size

_BAR_CELLS = 64
_TABLES = {"settings": "Setting", "environment": "MLX variable"}
# Each ledger line gets a letter as well as a colour, so the bar is readable without colour.
_COLOURS = ("blue", "cyan", "green", "yellow", "magenta", "red")


def console(stderr: bool = False) -> Console:
    """Return a rich console that does not parse markup, and does not wrap lines in a pipe."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=1000 if piped else None
    )


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Iterable[int] = ()
) -> None:
    """Print a borderless table. `right` has the indices of the right-aligned columns."""
    table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="bold")
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    screen = console()
    with screen.capture() as captured:
        screen.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        console(stderr=True).print(Text("Warning: ", "yellow") + Text(warning), soft_wrap=True)


def announce(planner: Planner) -> Plan:
    """Make the plan that is about to run, check that it can, and summarise it on stderr."""
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    plan = planner.plan(leave_out_broken=True)
    problem = plan.model and plan.model.problem  # raised below, so not also a warning
    print_warnings([warning for warning in plan.warnings if warning != problem])
    plan.check_runs()
    machine = f"{plan.hardware.name} ({plan.hardware.backend.name}), profile {plan.profile}"
    budget = f"Budget {format_size(plan.budget.bytes)} = {plan.budget.arithmetic}"
    if lineup := plan.lineup:
        lines = [
            f"{member.name}: {_describe_weights(member.plan)}; {_describe_limits(member.plan)}"
            for member in lineup.members
        ]
        ending = f"loaded at once: {_describe_groups(lineup.together)}"
    else:
        lines = [f"{plan.fit.model_spec.name}: {_describe_weights(plan)}"]
        ending = _describe_limits(plan)
    if cluster := plan.cluster:
        rank = plan.settings.cluster.rank or 0
        lines[0] += f", on rank {rank} of {len(cluster.nodes)}: {cluster.nodes[rank].part}"
    lines += [machine, f"{budget}; {ending}. `launch explain --all` shows the rest."]
    console(stderr=True).print("\n".join(lines), soft_wrap=True)
    return plan


def _describe_weights(plan: Plan) -> str:
    model_spec = plan.fit.model_spec
    precision = model_spec.quantization or model_spec.dtype
    return f"{format_size(model_spec.weights_bytes)} of weights, {precision}"


def _describe_limits(plan: Plan) -> str:
    return f"{plan.settings.batch.parallel} at once, context {plan.settings.kv.max_context:,}"


def _describe_groups(together: Iterable[Sequence[str]]) -> str:
    return ", or ".join(" + ".join(group) for group in together) or "none"


def print_plan(document: dict[str, Any], everything: bool) -> None:
    """Print the document of `launch explain`. `everything` adds default and derived settings."""
    models = document["models"]
    shared = {}
    if models:
        _print_sharing(document)
        shared = {table: _common_rows(table, models.values()) for table in _TABLES}
    elif document["nodes"]:
        _print_cluster(document)
    elif document["model"]:
        _print_model(document | document["model"], document["budget"]["bytes"])
    for name, model in models.items():
        _print_model(model, model["share_bytes"], f"{name}: ")
        model_only = {
            table: {key: row for key, row in model[table].items() if key not in shared[table]}
            for table in _TABLES
        }
        if _print_settings(model_only, everything, blank_line_before=False):
            print()
    if not document["nodes"]:
        print_table(["", ""], _machine_summary(document))
    num_shown = _print_settings(
        shared or document, everything, blank_line_before=not document["nodes"]
    )
    num_hidden = sum(len((shared or document)[table]) for table in _TABLES) - num_shown
    if num_hidden:
        console().print(
            f"\n--all adds the {num_hidden} values that are defaults or derived.", style="dim"
        )
    for warning in document["warnings"]:
        console().print(Text("\nWarning: ", "yellow") + Text(warning), soft_wrap=True)


def _print_model(model: dict[str, Any], budget: int, label: str = "") -> None:
    console().print(Text(label, "bold") + _verdict(model), soft_wrap=True)
    _print_slow_paths(model)
    print()
    _print_ledger(model["ledger"], budget, f"One request of {model['context']:,} tokens")
    print()


def _print_slow_paths(model: dict[str, Any]) -> None:
    """Print a line for each reason why layers run without batching or without a kernel."""
    for path in model["slow_paths"]:
        layers = "1 layer" if path["layers"] == 1 else f"{path['layers']} layers"
        console().print(f"No {path['lacks']} for {layers}: {path['reason']}.", soft_wrap=True)


def _print_cluster(document: dict[str, Any]) -> None:
    """Print the verdict, a table of the nodes, and each node's ledger."""
    nodes = document["nodes"]
    if document["model"]:
        limiting = (
            f" Rank {node['rank']} limits the context." for node in nodes if node["limits_context"]
        )
        console().print(_verdict(document | document["model"]) + "".join(limiting), soft_wrap=True)
        _print_slow_paths(document["model"])
        print()

    def row(node: dict[str, Any]) -> tuple[str, ...]:
        hardware = node["hardware"]
        model = node["model"]
        layers = node["layers"]
        simulated = ", simulated" if hardware["simulated"] else ""
        if layers:
            part = f"{layers[0]}-{layers[-1]}"
        elif model:
            part = f"1/{len(nodes)} of each"
        else:
            part = ""
        return (
            str(node["rank"]),
            node["address"],
            f"{hardware['name']} ({node['profile']}{simulated})",
            format_size(node["budget"]["bytes"]),
            part,
            format_size(model["weights_bytes"]) if model else "",
        )

    print_table(
        ["Rank", "Address", "Hardware", "Budget", "Layers", "Weights"], map(row, nodes), [3, 5]
    )
    print()
    for node in filter(lambda node: node["model"], nodes):
        title = f"Rank {node['rank']}, one request of {node['model']['context']:,} tokens"
        _print_ledger(node["ledger"], node["budget"]["bytes"], title)
        print()


def _print_sharing(document: dict[str, Any]) -> None:
    """Print how several models share the budget, and which can be loaded together."""
    sharing = document["sharing"]
    models = document["models"]
    verdict = Text("fit", "green") if sharing["fits"] else Text("do not fit", "red")
    groups = f". Loaded at once: {_describe_groups(sharing['together'])}."
    console().print(Text("The models ", "bold") + verdict + groups, soft_wrap=True)
    print()

    def row(name: str, model: dict[str, Any]) -> tuple[str, ...]:
        companions = {
            companion for group in sharing["together"] if name in group for companion in group
        }
        timeout = model["idle_timeout"]
        idle = f"until needed, or idle for {timeout:g} s" if timeout else "until its room is needed"
        return (
            f"{name} (default)" if model["default"] else name,
            format_size(model["share_bytes"]),
            f"{model['max_context']:,}" if model["fits"] else "-",
            "pinned" if model["pinned"] else idle,
            ", ".join(
                companion for companion in models if companion in companions and companion != name
            )
            or "none",
        )

    rows = [row(name, model) for name, model in models.items()]
    rows += [(line["name"], format_size(line["bytes"]), "", "", "") for line in sharing["ledger"]]
    print_table(["Model", "Share", "Context", "Stays", "Fits with"], rows, right=[1, 2])
    print()


def _common_rows(table: str, models: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the rows of `table` that are identical for all models."""
    first, *rest = (model[table] for model in models)
    return {key: row for key, row in first.items() if all(rows.get(key) == row for rows in rest)}


def _print_settings(
    tables: dict[str, Any], everything: bool, blank_line_before: bool = True
) -> int:
    """Print the tables of settings and MLX variables, and return the number of rows printed."""
    num_shown = 0
    for table, title in _TABLES.items():
        rows = [
            (key, _format_value(key, row["value"]), _format_source(key, row))
            for key, row in tables[table].items()
            if everything or _was_chosen(row)
        ]
        if rows:
            if blank_line_before or num_shown:
                print()
            print_table([title, "Value", "Source"], rows)
        num_shown += len(rows)
    return num_shown


def _was_chosen(row: dict[str, Any]) -> bool:
    """Return whether the user or a profile set a value, even if planning then replaced it."""
    origins = (row, *row.get("overrides", ()))
    return any(origin["layer"] not in ("default", "derived") for origin in origins)


def _verdict(model: dict[str, Any]) -> Text:
    """Return a sentence on whether the model fits, and with how long a context."""
    name = Text(f"{model['name']} ({model['quantization'] or model['dtype']}) ", "bold")
    if model["rough"]:
        return name + Text("cannot be served", "red") + ": mlx-lm cannot load it. Sizes are rough."
    if model["problem"]:
        return name + Text("cannot be served", "red") + f". {model['problem']}"
    if not model["fits"]:
        longest = model["max_context"]
        shorter = (
            f" The longest that fits is {longest:,}." if 0 < longest < model["context"] else ""
        )
        request = f" with one request of {model['context']:,} tokens."
        return name + Text("does not fit", "red") + request + shorter
    parallel = model["settings"]["batch.parallel"]["value"]
    context_each = model["max_context_parallel"]
    together = (
        f", {context_each:,} each for {parallel}"
        if context_each
        else f", and no room for {parallel}"
    )
    contexts = f": {model['max_context']:,} tokens"
    if parallel > 1:
        contexts += f" alone{together} at once"
    return name + Text("fits", "green") + f"{contexts}."


def _machine_summary(document: dict[str, Any]) -> list[tuple[str, str]]:
    hardware = document["hardware"]
    budget = document["budget"]
    backend = hardware["backend"] + (", simulated" if hardware["simulated"] else "")
    available = hardware["available_bytes"]
    device = hardware["device_bytes"]
    now = "" if available is None else f"; {format_size(available)} available now"
    threshold = f"{budget['emergency_bytes'] / device:.0%} of {format_size(device)}"
    return [
        ("Hardware", f"{hardware['name']} ({backend}), profile {document['profile']}"),
        ("Pool", f"{format_size(hardware['pool_bytes'])}: {hardware['pool_basis']}{now}"),
        ("Budget", f"{format_size(budget['bytes'])} = {budget['arithmetic']}"),
        ("Emergency", f"{format_size(budget['emergency_bytes'])} = {threshold}"),
    ]


def _print_ledger(ledger: list[dict[str, Any]], budget: int, title: str) -> None:
    """Print a bar that shows each ledger line's part of the budget, and then the lines."""
    total = sum(line["bytes"] for line in ledger)
    ends = [
        round(end * _BAR_CELLS / max(total, budget))
        for end in accumulate(line["bytes"] for line in ledger)
    ]
    bar = Text("[")
    rows = []
    for index, (line, colour) in enumerate(zip(ledger, cycle(_COLOURS), strict=False)):
        letter = chr(ord("a") + index)
        bar.append(letter * (ends[index] - len(bar) + 1), f"reverse {colour}")
        size = (
            f"({format_size(line['uncharged_bytes'])})"
            if line["uncharged_bytes"]
            else format_size(line["bytes"])
        )
        rows.append((Text(letter, colour), line["name"], size, line["basis"]))
    console().print(
        bar + Text("." * (_BAR_CELLS + 1 - len(bar)) + f"] {total / max(budget, 1):.0%}")
    )
    remainder_row = (
        "",
        "free" if total <= budget else "over the budget",
        format_size(abs(budget - total)),
        "",
    )
    print_table(["", title, "Size", "Basis"], [*rows, remainder_row], right=[2])


def _format_value(key: str, value: object) -> str:
    return DECLARATIONS[key].show(value) if key in DECLARATIONS else str(value)


def _format_source(key: str, row: dict[str, Any]) -> Text:
    """Format where a value came from, and the values that it overrode."""

    def format_origin(entry: dict[str, Any]) -> str:
        return "default" if entry["where"] == "built in" else f"{entry['layer']}: {entry['where']}"

    def format_overridden(entry: dict[str, Any]) -> str:
        other_key = f"{entry['key']} = " if "key" in entry else ""
        return f"{other_key}{_format_value(key, entry['value'])} ({format_origin(entry)})"

    overridden = [
        format_overridden(entry)
        for entry in row.get("overrides", ())
        if entry["value"] is not None
        and (entry["value"], entry["layer"]) != (row["value"], "default")
    ]
    text = Text(format_origin(row), "dim" if row["layer"] == "default" else "")
    return text.append(f"; over {', '.join(overridden)}", "dim") if overridden else text
