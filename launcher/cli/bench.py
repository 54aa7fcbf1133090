"""`launch bench`."""

from pathlib import Path

import click

from launcher.cli import param_types
from launcher.cli.measuring import (
    check_outputs,
    deliver,
    length_options,
    output_options,
    progress,
    result_option,
)
from launcher.cli.options import PlanCommand, gather_planner
from launcher.tuning.workloads import WORKLOADS, Workload


@click.command(cls=PlanCommand, epilog="Example: launch bench --against mlx-lm --workload mixed:8")
@click.option(
    "--workload",
    "named",
    type=param_types.workload,
    multiple=True,
    default=["uniform"],
    metavar="NAME[:N,N]",
    help=f"{', '.join(WORKLOADS)}; with its own client counts after a colon. May be repeated.",
)
@click.option(
    "--clients",
    "--concurrency",
    type=param_types.counts,
    default="1,4",
    metavar="N,N",
    show_default=True,
)
@length_options
@click.option("--url", help="Measure the OpenAI-compatible server here, and start none.")
@click.option("--against", type=click.Choice(["mlx-lm"]), help="Also run mlx_lm.server.")
@click.option(
    "--interleave/--no-interleave",
    default=True,
    help="Keep both servers up and alternate, or run one after the other.",
)
@result_option
@output_options
def bench(
    named: list[tuple[str, list[int] | None]],
    clients: list[int],
    repeats: int,
    url: str | None,
    against: str | None,
    interleave: bool,
    output: Path | None,
    report: Path | None,
    as_json: bool,
    **lengths: int,
) -> None:
    """Measure throughput, latency and memory over HTTP."""
    from launcher.cli.render import announce
    from launcher.settings.merge import merge
    from launcher.tuning.bench import Bench
    from launcher.tuning.client import Client
    from launcher.tuning.results import Result
    from launcher.tuning.servers import Target

    if url and (against or not url.startswith(("http://", "https://"))):
        raise click.UsageError("--url takes an http:// or https:// address, and no --against.")
    check_outputs(output, report)
    planner = gather_planner()
    workloads = [Workload(name, n, **lengths) for name, own in named for n in own or clients]
    if url:
        given = merge(planner.layers).settings
        result = Result("bench", None, secret=given.server.api_key)
        client = Client(url, given.server.api_key, given.model.name)
        Bench(result, workloads, repeats, progress).run([Target(url, client)])
    else:
        result = Result("bench", plan := announce(planner))
        Bench(result, workloads, repeats, progress).run_plan(plan, against is not None, interleave)
    deliver(result, output, report, as_json)
