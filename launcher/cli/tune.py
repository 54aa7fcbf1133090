"""`launch tune`: search for the best settings, or compare given values."""

from pathlib import Path

import click

from launcher.cli import param_types
from launcher.cli.measuring import (
    check_outputs,
    deliver,
    gather_for_timing,
    length_options,
    output_options,
    progress,
)
from launcher.cli.options import PlanCommand, path_option
from launcher.tuning.workloads import WORKLOADS, Workload


@click.command(cls=PlanCommand, epilog="Example: launch tune --model ./my-model --output mine.toml")
@path_option("--output", help="The profile to write.")
@click.option(
    "--workload",
    "name",
    type=click.Choice([name for name in WORKLOADS if name != "image"]),
    default="uniform",
    show_default=True,
)
@click.option(
    "--clients",
    "--concurrency",
    type=click.IntRange(1, param_types.MAX_CLIENTS),
    default=8,
    show_default=True,
)
@length_options
@click.option(
    "--first-token-limit",
    type=param_types.duration,
    metavar="SECONDS",
    help="Seek the most throughput with a first-token p95 under this.",
)
@click.option(
    "--time-limit", type=param_types.duration, default="300", metavar="SECONDS", show_default=True
)
@click.option(
    "--sweep",
    "sweeps",
    type=param_types.sweep,
    multiple=True,
    metavar="KEY=A,B,C",
    help="Compare these values, in place of a search. Several give every combination.",
)
@path_option("--results", help="Write the result as JSON.")
@output_options
def tune(
    output: Path | None,
    name: str,
    clients: int,
    repeats: int,
    first_token_limit: float | None,
    time_limit: float,
    sweeps: list[tuple[str, list[str]]],
    results: Path | None,
    report: Path | None,
    as_json: bool,
    **lengths: int,
) -> None:
    """Find this machine's best values, and write them as a profile."""
    from launcher.cli.announce import announce
    from launcher.tuning import tune as tuning
    from launcher.tuning.search import Objective

    if bool(output) == bool(sweeps):
        raise click.UsageError("Give either --output FILE, to search, or --sweep, to compare.")
    check_outputs(output, results, report)
    planner = gather_for_timing()
    workload = Workload(name, clients, **lengths)
    announce(planner)
    if not output:
        result = tuning.sweep(planner, workload, dict(sweeps), repeats, progress)
        deliver(result, results, report, as_json)
        return
    result = tuning.tune(
        planner, workload, Objective(first_token_limit), time_limit, output, progress
    )
    deliver(result, results, report, as_json)
    progress(f"Wrote {output}. Use it with --profile.")
