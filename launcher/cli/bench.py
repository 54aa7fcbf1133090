"""`launch bench`: measure a server's throughput, latency and memory."""

import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import click

from launcher.cli import param_types
from launcher.cli.measuring import (
    check_outputs,
    deliver,
    gather_for_timing,
    length_options,
    output_options,
    progress,
    result_option,
)
from launcher.cli.options import PlanCommand
from launcher.tuning.workloads import WORKLOADS, Workload


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@click.command(cls=PlanCommand, epilog="Example: launch bench --against mlx-lm --workload mixed:8")
@click.option(
    "--workload",
    "workload_specs",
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
@click.option(
    "--sampling",
    type=param_types.sampling,
    metavar="NAME=X,...",
    help="Sample with these request fields, such as temperature=1,top_k=20. The default is greedy.",
)
@click.option("--url", help="Measure the OpenAI-compatible server here, and start none.")
@click.option(
    "--against",
    multiple=True,
    metavar="mlx-lm|URL",
    help="Also run mlx_lm.server, or measure the OpenAI-style server at a URL. May be repeated.",
)
@click.option(
    "--interleave/--no-interleave",
    default=True,
    help="Keep both servers up and alternate, or run one after the other.",
)
@result_option
@output_options
def bench(
    workload_specs: list[tuple[str, list[int] | None]],
    clients: list[int],
    repeats: int,
    sampling: dict[str, float] | None,
    url: str | None,
    against: tuple[str, ...],
    interleave: bool,
    output: Path | None,
    report: Path | None,
    as_json: bool,
    **lengths: int,
) -> None:
    """Measure throughput, latency and memory over HTTP."""
    from launcher.cli.announce import announce
    from launcher.cli.render import print_warnings
    from launcher.settings.merge import merge
    from launcher.tuning.bench import Bench
    from launcher.tuning.pooling_client import client_type, pooling_workload
    from launcher.tuning.results import Result
    from launcher.tuning.servers import MLX_LM, Target

    if any(re.match(r"([^/]*//)?[^/#]*@|[^#]*\?", address) for address in (url or "", *against)):
        raise click.UsageError(
            "A URL's password or query is never sent, and would be saved with the result. "
            "Leave it out. For --url, give the key as LAUNCH_SERVER__API_KEY."
        )
    if url and (against or not _is_url(url)):
        raise click.UsageError("--url takes an http:// or https:// address, and no --against.")
    if unknown := [target for target in against if target != MLX_LM and not _is_url(target)]:
        raise click.UsageError(f"--against takes {MLX_LM} or an http:// address, not {unknown[0]}.")
    check_outputs(output, report)
    planner = gather_for_timing()
    workloads = [
        Workload(name, num_clients, **lengths)
        for name, client_counts in workload_specs
        for num_clients in client_counts or clients
    ]
    if url:
        resolved = merge(planner.layers)
        settings = resolved.settings
        print_warnings(
            f"{origin.where} has no effect with --url. Set it where that server starts."
            for key, (origin, *_) in resolved.history.items()
            if origin.layer == "cli" and key not in ("model.name", "model.task", "server.api_key")
        )
        result = Result("bench", None, secret=settings.server.api_key)
        task = settings.model.task
        if task in ("embed", "rerank"):
            workloads = [pooling_workload(workload, sys.maxsize) for workload in workloads]
        client = client_type(task)(
            url, settings.server.api_key, planner.only or settings.model.name
        )
        Bench(result, workloads, repeats, progress, sampling).run([Target(url, client)])
    else:
        plan = announce(planner)
        if plan.fit.model_spec.pooling:
            workloads = [
                pooling_workload(workload, plan.fit.context_limit) for workload in workloads
            ]
        result = Result("bench", plan)
        Bench(result, workloads, repeats, progress, sampling).run_plan(
            plan, list(dict.fromkeys(against)), interleave
        )
    deliver(result, output, report, as_json)
