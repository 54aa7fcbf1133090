"""`launch report`: draw a saved result, or compare two."""

import sys
from pathlib import Path

import click

from launcher.cli.measuring import check_outputs, print_result, print_tables, report_option
from launcher.cli.options import real_path

_FILE = click.Path(path_type=Path)


@click.command(epilog="Example: launch report before.json after.json")
@click.argument("first", type=_FILE, metavar="A.json")
@click.argument("second", type=_FILE, metavar="[B.json]", required=False)
@report_option
def report(first: Path, second: Path | None, report: Path | None) -> None:
    """Show a saved result of bench, tune or soak, or compare two.

    With two, it exits 1 if B is worse than A by more than the noise between their rounds.
    """
    from launcher import atomic
    from launcher.tuning.regression import compare
    from launcher.tuning.saved import read_result

    paths = [first, second] if second else [first]
    if report and real_path(report) in map(real_path, paths):
        raise click.UsageError("--report would replace the result. Give the page its own name.")
    check_outputs(report)
    results = list(map(read_result, paths))
    difference = compare(*results) if second else None
    if difference:
        for letter, path, result in zip("AB", paths, results, strict=True):
            click.echo(f"{letter}  {path}, of {result.created}\n   {result.setup}")
            click.echo(f"   {result.software}")
        print_tables([difference.table()], [*difference.notes, *difference.verdict()])
    else:
        print_result(results[0])
    if report:
        from launcher.tuning.report import render

        atomic.write_text(report, render(results[-1], difference))
    if difference and difference.is_worse:
        sys.exit(1)
