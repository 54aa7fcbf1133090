"""`launch soak`: run a long stress test against a server."""

import sys
from pathlib import Path

import click

from launcher.cli import param_types
from launcher.cli.measuring import (
    check_outputs,
    count_option,
    deliver,
    output_options,
    progress,
    result_option,
)
from launcher.cli.options import PlanCommand, gather_planner, one_model
from launcher.tuning.workloads import Workload


@click.command(cls=PlanCommand, epilog="Example: launch soak --duration 30m --pressure 4GiB..20GiB")
@click.option(
    "--duration", type=param_types.duration, default="5m", metavar="TIME", show_default=True
)
@click.option(
    "--pressure",
    type=param_types.size_range,
    metavar="A..B",
    help="Memory that a helper takes in steps.",
)
@click.option(
    "--clients",
    type=click.IntRange(1, param_types.MAX_CLIENTS),
    help="Default: half more than --parallel.",
)
@count_option("--prompt-tokens", None, "The longest prompt. Default: four prefill steps.")
@count_option("--max-tokens", 256, "The longest answer.")
@result_option
@output_options
def soak(
    duration: float,
    pressure: tuple[int, int] | None,
    clients: int | None,
    prompt_tokens: int | None,
    max_tokens: int,
    output: Path | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Run varied traffic for a long time, and say whether the server stayed sound."""
    from launcher.cli.announce import announce
    from launcher.tuning.soak import soak as run_soak
    from launcher.tuning.verdicts import has_failed

    check_outputs(output, report)
    plan = announce(one_model(gather_planner()))
    plan.check_generates("This command")
    batch = plan.settings.batch
    clients = clients or batch.parallel * 3 // 2 + 1
    workload = Workload("soak", clients, prompt_tokens or 4 * batch.prefill_step, max_tokens)
    result = run_soak(plan, workload, duration, pressure, progress)
    if has_failed(deliver(result, output, report, as_json)):
        sys.exit(1)
