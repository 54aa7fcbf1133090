"""A server's status as people read it."""

from typing import Any

from rich.text import Text

from launcher.cli.render import console, print_table
from launcher.settings.sizes import format_size

_MOST_REQUESTS = 40  # of one model; --json has them all
_REASONS = {
    "row": "a row (batch.parallel)",
    "memory": "memory in the budget",
    "other_programs": "memory that other programs hold",
    "prefix": "a prefix that another request is reading",
    "disk": "its prefix from the disk",
    "model": "its model's turn",
    "step": "the current step to end",
}


def print_status(document: dict[str, Any]) -> None:
    console().print(_heading("Server", document))
    _print_ledger(document["ledger"])
    for model in document["models"]:
        print()
        console().print(_heading(model["name"], model) + f"; context {model['context']:,}")
        if model["failure"]:
            console().print(f"  {model['failure']}", soft_wrap=True)
        if model["footprint_bytes"]:
            _print_ledger(model["ledger"])
        _print_requests(model["requests"])
    print(end="", flush=True)


def _heading(name: str, part: dict[str, Any]) -> Text:
    state = Text(part["state"], "green" if part["state"] == "ok" else "yellow")
    used, budget = format_size(part["footprint_bytes"]), format_size(part["budget_bytes"])
    memory = f"{used} of {budget}" if part["footprint_bytes"] else f"may take {budget}"
    return Text.assemble((name, "bold"), ": ", state, f", {memory}")


def _print_ledger(lines: list[dict[str, Any]]) -> None:
    def size(value: int | None) -> str:
        return "-" if value is None else format_size(value)

    rows = [("", x["name"], size(x["used_bytes"]), size(x["planned_bytes"])) for x in lines]
    if rows:
        print_table(["", "Memory", "In use", "Planned"], rows, right=[2, 3])


def _print_requests(requests: list[dict[str, Any]]) -> None:
    shown = sorted(requests, key=lambda each: bool(each["waits_for"]))[:_MOST_REQUESTS]
    rows = [
        (
            "",
            str(each["id"]),
            each["state"],
            f"{each['seconds']:.1f} s",
            f"{each['read_tokens']:,} / {each['prompt_tokens']:,}",
            f"{each['cached_tokens']:,}",
            f"{each['answer_tokens']:,}",
            f"{speed:,.1f}" if (speed := each["tokens_per_second"]) else "-",
            _REASONS.get(each["waits_for"], each["waits_for"] or ""),
        )
        for each in shown
    ]
    if rows:
        print()
        headers = ["Request", "State", "Age", "Prompt read", "Cached", "Answer", "Tok/s"]
        print_table(["", *headers, "Waits for"], rows, right=[1, 3, 4, 5, 6, 7])
    if len(requests) > len(shown):
        print(f"  and {len(requests) - len(shown):,} more")
