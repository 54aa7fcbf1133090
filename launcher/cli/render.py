"""A plan as people read it."""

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
# Each line has a letter as well as a colour, so that the bar reads without colour too.
_COLOURS = ("blue", "cyan", "green", "yellow", "magenta", "red")


def console(stderr: bool = False) -> Console:
    """Users' text is never markup, and a pipe gets whole lines."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=1000 if piped else None
    )


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Iterable[int] = ()
) -> None:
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
    """Make the plan that is about to run, and say what it is on stderr."""
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    plan = planner.plan(leave_out_broken=True)
    problem = plan.model and plan.model.problem  # it is about to be the error
    print_warnings([each for each in plan.warnings if each != problem])
    plan.check_runs()
    machine = f"{plan.hardware.name} ({plan.hardware.backend.name}), profile {plan.profile}"
    budget = f"Budget {format_size(plan.budget.bytes)} = {plan.budget.arithmetic}"
    if lineup := plan.lineup:
        lines = [f"{m.name}: {_weights(m.plan)}; {_limits(m.plan)}" for m in lineup.members]
        ending = f"loaded at once: {_groups(lineup.together)}"
    else:
        lines, ending = [f"{plan.fit.model_spec.name}: {_weights(plan)}"], _limits(plan)
    if cluster := plan.cluster:
        rank = plan.settings.cluster.rank or 0
        lines[0] += f", on rank {rank} of {len(cluster.nodes)}: {cluster.nodes[rank].part}"
    lines += [machine, f"{budget}; {ending}. `launch explain --all` shows the rest."]
    console(stderr=True).print("\n".join(lines), soft_wrap=True)
    return plan


def _weights(plan: Plan) -> str:
    shape = plan.fit.model_spec
    return f"{format_size(shape.weights_bytes)} of weights, {shape.quantization or shape.dtype}"


def _limits(plan: Plan) -> str:
    return f"{plan.settings.batch.parallel} at once, context {plan.settings.kv.max_context:,}"


def _groups(together: Iterable[Sequence[str]]) -> str:
    return ", or ".join(" + ".join(group) for group in together) or "none"


def print_plan(document: dict[str, Any], everything: bool) -> None:
    models, shared = document["models"], {}
    if models:
        _print_sharing(document)
        shared = {table: _alike(table, models.values()) for table in _TABLES}
    elif document["nodes"]:
        _print_cluster(document)
    elif document["model"]:
        _print_model(document | document["model"], document["budget"]["bytes"])
    for name, model in models.items():
        _print_model(model, model["share_bytes"], f"{name}: ")
        own = {t: {k: row for k, row in model[t].items() if k not in shared[t]} for t in _TABLES}
        if _print_settings(own, everything, before=False):
            print()
    if not document["nodes"]:
        print_table(["", ""], _summary(document))
    shown = _print_settings(shared or document, everything, before=not document["nodes"])
    if hidden := sum(len((shared or document)[table]) for table in _TABLES) - shown:
        console().print(
            f"\n--all adds the {hidden} values that are defaults or derived.", style="dim"
        )
    for warning in document["warnings"]:
        console().print(Text("\nWarning: ", "yellow") + Text(warning), soft_wrap=True)


def _print_model(model: dict[str, Any], budget: int, label: str = "") -> None:
    console().print(Text(label, "bold") + _verdict(model), soft_wrap=True)
    print()
    _print_ledger(model["ledger"], budget, f"One request of {model['context']:,} tokens")
    print()


def _print_cluster(document: dict[str, Any]) -> None:
    nodes = document["nodes"]
    if document["model"]:
        limiting = (f" Rank {n['rank']} limits the context." for n in nodes if n["limits_context"])
        console().print(_verdict(document | document["model"]) + "".join(limiting), soft_wrap=True)
        print()

    def row(node: dict[str, Any]) -> tuple[str, ...]:
        hardware, model, layers = node["hardware"], node["model"], node["layers"]
        return (
            str(node["rank"]),
            node["address"],
            f"{hardware['name']} ({node['profile']}{', simulated' * hardware['simulated']})",
            format_size(node["budget"]["bytes"]),
            f"{layers[0]}-{layers[-1]}" if layers else f"1/{len(nodes)} of each" * bool(model),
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
    sharing, models = document["sharing"], document["models"]
    verdict = Text("fit", "green") if sharing["fits"] else Text("do not fit", "red")
    groups = f". Loaded at once: {_groups(sharing['together'])}."
    console().print(Text("The models ", "bold") + verdict + groups, soft_wrap=True)
    print()

    def row(name: str, model: dict[str, Any]) -> tuple[str, ...]:
        beside = {other for group in sharing["together"] if name in group for other in group}
        timeout = model["idle_timeout"]
        idle = f"until needed, or idle for {timeout:g} s" if timeout else "until its room is needed"
        return (
            name + " (default)" * model["default"],
            format_size(model["share_bytes"]),
            f"{model['max_context']:,}" if model["fits"] else "-",
            "pinned" if model["pinned"] else idle,
            ", ".join(other for other in models if other in beside and other != name) or "none",
        )

    rows = [row(*each) for each in models.items()]
    rows += [(line["name"], format_size(line["bytes"]), "", "", "") for line in sharing["ledger"]]
    print_table(["Model", "Share", "Context", "Stays", "Fits with"], rows, right=[1, 2])
    print()


def _alike(table: str, models: Iterable[dict[str, Any]]) -> dict[str, Any]:
    first, *others = (model[table] for model in models)
    return {key: row for key, row in first.items() if all(o.get(key) == row for o in others)}


def _print_settings(tables: dict[str, Any], everything: bool, before: bool = True) -> int:
    """It returns how many it printed. A blank line goes `before` them."""
    shown = 0
    for table, title in _TABLES.items():
        rows = [
            (key, _value(key, row["value"]), _source(key, row))
            for key, row in tables[table].items()
            if everything or _was_chosen(row)
        ]
        if rows:
            print(end="\n" * bool(before or shown))
            print_table([title, "Value", "Source"], rows)
        shown += len(rows)
    return shown


def _was_chosen(row: dict[str, Any]) -> bool:
    """By the user or by a profile, even if planning then replaced the value."""
    origins = (row, *row.get("overrides", ()))
    return any(each["layer"] not in ("default", "derived") for each in origins)


def _verdict(model: dict[str, Any]) -> Text:
    name = Text(f"{model['name']} ({model['quantization'] or model['dtype']}) ", "bold")
    if model["rough"]:
        return name + Text("cannot be served", "red") + ": mlx-lm cannot load it. Sizes are rough."
    if model["problem"]:
        return name + Text("cannot be served", "red") + f". {model['problem']}"
    if not model["fits"]:
        most = model["max_context"]
        shorter = f" The longest that fits is {most:,}." if 0 < most < model["context"] else ""
        request = f" with one request of {model['context']:,} tokens."
        return name + Text("does not fit", "red") + request + shorter
    parallel = model["settings"]["batch.parallel"]["value"]
    each = model["max_context_parallel"]
    together = f", {each:,} each for {parallel}" if each else f", and no room for {parallel}"
    contexts = f": {model['max_context']:,} tokens" + f" alone{together} at once" * (parallel > 1)
    return name + Text("fits", "green") + f"{contexts}."


def _summary(document: dict[str, Any]) -> list[tuple[str, str]]:
    hardware, budget = document["hardware"], document["budget"]
    backend = hardware["backend"] + (", simulated" if hardware["simulated"] else "")
    available, device = hardware["available_bytes"], hardware["device_bytes"]
    now = "" if available is None else f"; {format_size(available)} available now"
    threshold = f"{budget['emergency_bytes'] / device:.0%} of {format_size(device)}"
    return [
        ("Hardware", f"{hardware['name']} ({backend}), profile {document['profile']}"),
        ("Pool", f"{format_size(hardware['pool_bytes'])}: {hardware['pool_basis']}{now}"),
        ("Budget", f"{format_size(budget['bytes'])} = {budget['arithmetic']}"),
        ("Emergency", f"{format_size(budget['emergency_bytes'])} = {threshold}"),
    ]


def _print_ledger(ledger: list[dict[str, Any]], budget: int, title: str) -> None:
    total = sum(line["bytes"] for line in ledger)
    ends = [
        round(end * _BAR_CELLS / max(total, budget))
        for end in accumulate(x["bytes"] for x in ledger)
    ]
    bar, rows = Text("["), []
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
    left = (
        "",
        "free" if total <= budget else "over the budget",
        format_size(abs(budget - total)),
        "",
    )
    print_table(["", title, "Size", "Basis"], [*rows, left], right=[2])


def _value(key: str, value: object) -> str:
    return DECLARATIONS[key].show(value) if key in DECLARATIONS else str(value)


def _source(key: str, row: dict[str, Any]) -> Text:
    def origin(each: dict[str, Any]) -> str:
        return "default" if each["where"] == "built in" else f"{each['layer']}: {each['where']}"

    def loser(each: dict[str, Any]) -> str:
        rival = f"{each['key']} = " if "key" in each else ""
        return f"{rival}{_value(key, each['value'])} ({origin(each)})"

    losers = [
        loser(each)
        for each in row.get("overrides", ())
        if each["value"] is not None and (each["value"], each["layer"]) != (row["value"], "default")
    ]
    text = Text(origin(row), "dim" if row["layer"] == "default" else "")
    return text.append(f"; over {', '.join(losers)}", "dim") if losers else text
