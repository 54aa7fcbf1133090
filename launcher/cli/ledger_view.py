"""Print a ledger, as a bar and a table."""

from itertools import accumulate, cycle
from typing import Any

from rich.text import Text

from launcher.cli.render import console, print_table
from launcher.settings.sizes import format_size

_BAR_CELLS = 64
# Each ledger line gets a letter as well as a colour, so the bar is readable without colour.
_COLOURS = ("blue", "cyan", "green", "yellow", "magenta", "red")


def print_ledger(ledger: list[dict[str, Any]], budget: int, title: str) -> None:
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
