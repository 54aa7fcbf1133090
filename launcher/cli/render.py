"""Print tables and warnings in the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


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
