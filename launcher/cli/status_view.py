"""Print a server's /v1/status document for people."""

from typing import Any

from rich.text import Text

from launcher.cli.render import console, print_table
from launcher.settings.sizes import format_size

_MAX_REQUESTS_SHOWN = 40  # for each model; --json has them all
_WAIT_REASONS = {
    "row": "a row (batch.parallel)",
    "memory": "memory in the budget",
    "other_programs": "memory that other programs hold",
    "prefix": "a prefix that another request is reading",
    "disk": "its prefix from the disk",
    "model": "its model's turn",
    "step": "the current step to end",
}


def print_status(document: dict[str, Any]) -> None:
    """Print the server's ledger, and then each model's state, ledger and requests."""
    console().print(_heading("Server", document))
    _print_ledger(document["ledger"])
    for model in document["models"]:
        print()
        console().print(_heading(model["name"], model) + f"; context {model['context']:,}")
        if model["failure"]:
            console().print(f"  {model['failure']}", soft_wrap=True)
        if (counts := model.get("speculation")) and counts["drafts"]:
            console().print(f"  {_acceptance(counts)}", soft_wrap=True)
        if model["footprint_bytes"]:
            _print_ledger(model["ledger"])
        _print_requests(model["requests"])
    states = [request["waits_for"] for model in document["models"] for request in model["requests"]]
    num_waiting = sum(map(bool, states))
    activity = f"{len(states) - num_waiting} running, {num_waiting} waiting" if states else "none"
    print(f"\nRequests: {activity}.", flush=True)


def _heading(name: str, part: dict[str, Any]) -> Text:
    state = Text(part["state"], "green" if part["state"] == "ok" else "yellow")
    used = format_size(part["footprint_bytes"])
    budget = format_size(part["budget_bytes"])
    memory = f"{used} of {budget}" if part["footprint_bytes"] else f"may take {budget}"
    if loan_bytes := part.get("loan_bytes"):
        memory += f", and {format_size(loan_bytes)} on loan for its prompt cache"
    return Text.assemble((name, "bold"), ": ", state, f", {memory}")


def _acceptance(counts: dict[str, int]) -> str:
    num_drafts = counts["drafts"]
    return (
        f"Speculation: {counts['accepted_tokens']:,} of {counts['draft_tokens']:,} draft tokens "
        f"accepted, {counts['accepted_drafts'] / num_drafts:.0%} of first ones; "
        f"{1 + counts['accepted_tokens'] / num_drafts:.1f} tokens a step"
    )


def _print_ledger(lines: list[dict[str, Any]]) -> None:
    def size(value: int | None) -> str:
        return "-" if value is None else format_size(value)

    rows = [
        ("", line["name"], size(line["used_bytes"]), size(line["planned_bytes"])) for line in lines
    ]
    if rows:
        print_table(["", "Memory", "In use", "Planned"], rows, right=[2, 3])


def _print_requests(requests: list[dict[str, Any]]) -> None:
    """Print a table of requests, with the running ones first."""
    shown = sorted(requests, key=lambda request: bool(request["waits_for"]))[:_MAX_REQUESTS_SHOWN]
    rows = [
        (
            "",
            str(request["id"]),
            request["state"],
            f"{request['seconds']:.1f} s",
            f"{request['read_tokens']:,} / {request['prompt_tokens']:,}",
            f"{request['cached_tokens']:,}",
            f"{request['answer_tokens']:,}",
            f"{speed:,.1f}" if (speed := request["tokens_per_second"]) else "-",
            _WAIT_REASONS.get(request["waits_for"], request["waits_for"] or ""),
        )
        for request in shown
    ]
    if rows:
        print()
        headers = ["Request", "State", "Age", "Prompt read", "Cached", "Answer", "Tok/s"]
        print_table(["", *headers, "Waits for"], rows, right=[1, 3, 4, 5, 6, 7])
    if len(requests) > len(shown):
        print(f"  and {len(requests) - len(shown):,} more")
