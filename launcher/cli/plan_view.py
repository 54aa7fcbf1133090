"""Print the document of `launch explain` for people."""

from typing import Any

from rich.text import Text

from launcher.cli.ledger_view import print_ledger
from launcher.cli.render import console, print_table
from launcher.cli.settings_view import TABLES, common_rows, print_settings
from launcher.cli.sharing_view import print_sharing
from launcher.cli.speed_view import print_speed
from launcher.settings.sizes import format_size


def print_plan(document: dict[str, Any], everything: bool) -> None:
    """Print the document of `launch explain`. `everything` adds default and derived settings."""
    models = document["models"]
    shared = {}
    if models:
        print_sharing(document)
        shared = {table: common_rows(table, models.values()) for table in TABLES}
    elif document["nodes"]:
        _print_cluster(document)
    elif document["model"]:
        _print_model(
            document | document["model"], document["budget"]["bytes"], document["hardware"]
        )
    else:
        print("No model is named, so this is only the machine. Try `launch explain MODEL`.\n")
    for name, model in models.items():
        _print_model(model, model["share_bytes"], document["hardware"], f"{name}: ")
        model_only = {
            table: {key: row for key, row in model[table].items() if key not in shared[table]}
            for table in TABLES
        }
        if print_settings(model_only, everything, blank_line_before=False):
            print()
    if not document["nodes"]:
        print_table(["", ""], _machine_summary(document))
    num_shown = print_settings(
        shared or document, everything, blank_line_before=not document["nodes"]
    )
    num_hidden = sum(len((shared or document)[table]) for table in TABLES) - num_shown
    if num_hidden:
        console().print(
            f"\n--all adds the {num_hidden} values that are defaults or derived.", style="dim"
        )
    for warning in document["warnings"]:
        console().print(Text("\nWarning: ", "yellow") + Text(warning), soft_wrap=True)


def _print_model(
    model: dict[str, Any], budget: int, hardware: dict[str, Any], label: str = ""
) -> None:
    console().print(Text(label, "bold") + headline(model), soft_wrap=True)
    if model["fits"] and model["servable"] and model["task"] == "generate":
        print_speed(model["speed"], hardware)
    _print_slow_paths(model)
    print()
    print_ledger(model["ledger"], budget, f"One request of {model['context']:,} tokens")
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
        console().print(headline(document | document["model"]) + "".join(limiting), soft_wrap=True)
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
        print_ledger(node["ledger"], node["budget"]["bytes"], title)
        print()


def headline(model: dict[str, Any]) -> Text:
    """Return a sentence on whether the model fits, and with how long a context."""
    name = Text(f"{model['name']} ({model['quantization'] or model['dtype']}) ", "bold")
    if model["problem"]:
        return name + Text("cannot be served", "red") + f". {model['problem']}"
    if not model["fits"]:
        longest = model["max_context"]
        shorter = (
            f" The longest that fits is {longest:,}." if 0 < longest < model["context"] else ""
        )
        request = f" with one request of {model['context']:,} tokens."
        return name + Text("does not fit", "red") + request + shorter
    if pooling := model["pooling"]:
        limit = f"up to {model['max_context']:,} tokens"
        work = f"embeds texts of {limit} in {pooling['dimensions']:,} dimensions"
        if model["task"] == "rerank":
            work = f"reranks, with {limit} for a query and a document"
        return name + Text("fits", "green") + f". It {work}: {', '.join(pooling['steps'])}."
    parallel = model["settings"]["batch.parallel"]["value"]
    longest = model["max_context"]
    context_each = model["max_context_parallel"]
    if model["context"] == longest:
        contexts = f", with {longest:,} tokens of context"
    else:
        contexts = f" with one request of {model['context']:,} tokens. The most is {longest:,}"
    if parallel > 1 and context_each == longest:
        contexts += f", even for {parallel} requests at once"
    elif parallel > 1 and context_each:
        contexts += f", or {context_each:,} each for {parallel} requests at once"
    elif parallel > 1:
        contexts += f", but not for {parallel} requests at once"
    return name + Text("fits", "green") + f"{contexts}."


def _machine_summary(document: dict[str, Any]) -> list[tuple[str, str]]:
    hardware = document["hardware"]
    budget = document["budget"]
    backend = hardware["backend"] + (", simulated" if hardware["simulated"] else "")
    available = hardware["available_bytes"]
    device = hardware["device_bytes"]
    now = "" if available is None else f"; {format_size(available)} available now"
    emergency = budget["emergency_bytes"]
    threshold = f"{format_size(emergency)} = {emergency / device:.0%} of {format_size(device)}"
    return [
        ("Hardware", f"{hardware['name']} ({backend}), profile {document['profile']}"),
        ("Pool", f"{format_size(hardware['pool_bytes'])}: {hardware['pool_basis']}{now}"),
        ("Budget", f"{format_size(budget['bytes'])} = {budget['arithmetic']}"),
        ("Emergency", f"{threshold}; past it, the engine drops its caches"),
    ]
