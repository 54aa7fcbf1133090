"""`launch bench`, `launch tune` and `launch soak`."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli import param_types
from launcher.cli.options import PlanCommand, gather_planner, json_option, path_option
from launcher.errors import LaunchError
from launcher.tuning.workloads import WORKLOADS, Workload

if TYPE_CHECKING:
    from launcher.tuning.results import Result

_COUNT = click.IntRange(1, 10**7)


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _number(flags: str, default: int | None, text: str) -> Callable[[Any], Any]:
    return click.option(
        *flags.split(), type=_COUNT, default=default, metavar="N", help=text, show_default=True
    )


_lengths = _options(
    _number("--prompt-tokens", 256, "Tokens in an ordinary prompt."),
    _number("--max-tokens", 128, "Tokens in an answer."),
    _number("--long-tokens", None, "The longest prompt, or the shared prefix."),
    _number("--repeats", 3, "Measured rounds."),
)
_outputs = _options(path_option("--report", help="Write a page with charts."), json_option)
_result_file = path_option("--output", help="Write the result as JSON.")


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
@_lengths
@click.option("--url", help="Measure the OpenAI-compatible server here, and start none.")
@click.option("--against", type=click.Choice(["mlx-lm"]), help="Also run mlx_lm.server.")
@click.option(
    "--interleave/--no-interleave",
    default=True,
    help="Keep both servers up and alternate, or run one after the other.",
)
@_result_file
@_outputs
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
    _check_outputs(output, report)
    planner = gather_planner()
    workloads = [Workload(name, n, **lengths) for name, own in named for n in own or clients]
    if url:
        given = merge(planner.layers).settings
        result = Result("bench", None, secret=given.server.api_key)
        client = Client(url, given.server.api_key, given.model.name)
        Bench(result, workloads, repeats, _progress).run([Target(url, client)])
    else:
        result = Result("bench", plan := announce(planner))
        Bench(result, workloads, repeats, _progress).run_plan(plan, against is not None, interleave)
    _deliver(result, output, report, as_json)


@click.command(cls=PlanCommand, epilog="Example: launch tune --model ./my-model --output mine.toml")
@path_option("--output", help="The profile to write.")
@click.option(
    "--workload", "name", type=click.Choice(list(WORKLOADS)), default="uniform", show_default=True
)
@click.option(
    "--clients",
    "--concurrency",
    type=click.IntRange(1, param_types.MAX_CLIENTS),
    default=8,
    show_default=True,
)
@_lengths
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
@_outputs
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
    from launcher.cli.render import announce
    from launcher.tuning import tune as tuning
    from launcher.tuning.search import Objective

    if bool(output) == bool(sweeps):
        raise click.UsageError("Give either --output FILE, to search, or --sweep, to compare.")
    _check_outputs(output, results, report)
    planner, workload = gather_planner(), Workload(name, clients, **lengths)
    announce(planner)
    if not output:
        result = tuning.sweep(planner, workload, dict(sweeps), repeats, _progress)
        return _deliver(result, results, report, as_json)
    result = tuning.tune(
        planner, workload, Objective(first_token_limit), time_limit, output, _progress
    )
    _deliver(result, results, report, as_json)
    details = result.details
    if details["best"] == result.runs[0].label:
        _progress("The starting values are best: no change gained more than the noise.")
    else:
        _progress(f"Best: {details['best']} ({'' if details['confirmed'] else 'not '}confirmed).")
    if not details["within_limit"]:
        _progress("It does not always meet the objective: see its failures and first-token times.")
    _progress(f"Wrote {output}. Use it with --profile.")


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
@_number("--prompt-tokens", None, "The longest prompt. Default: four prefill steps.")
@_number("--max-tokens", 256, "The longest answer.")
@_result_file
@_outputs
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
    """Run varied traffic for a long time. An overshoot, a lost request or growth fails it."""
    from launcher.cli.render import announce
    from launcher.tuning.soak import soak as endure

    _check_outputs(output, report)
    plan = announce(gather_planner())
    batch = plan.settings.batch
    clients = clients or batch.parallel * 3 // 2 + 1
    shape = Workload("soak", clients, prompt_tokens or 4 * batch.prefill_step, max_tokens)
    result = endure(plan, shape, duration, pressure, _progress)
    _deliver(result, output, report, as_json)
    if result.details["faults"]:
        raise LaunchError(" ".join(result.details["faults"]))


def _progress(message: str) -> None:
    click.echo(message, err=True)


def _check_outputs(*paths: Path | None) -> None:
    """Before measuring, so that no result is lost. The last path is the report's."""
    if paths[-1] and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--report needs matplotlib: pip install matplotlib.")
    for path in filter(None, paths):
        folder = next(each for each in path.expanduser().resolve().parents if each.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise click.UsageError(f"Cannot write {path}. Choose a folder that you can write to.")


def _deliver(result: "Result", output: Path | None, report: Path | None, as_json: bool) -> None:
    from launcher import atomic
    from launcher.cli.render import print_table
    from launcher.settings.sizes import format_size
    from launcher.tuning.results import versions
    from launcher.tuning.tables import table

    if as_json:
        json.dump(result.document(), sys.stdout, indent=1)
    else:
        if plan := result.plan:
            budget = format_size(plan.budget.bytes)
            print(f"{plan.fit.shape.name} on {plan.hardware.name}, budget {budget}")
            print(", ".join(f"{name} {version}" for name, version in versions().items()))
        headers, rows = table(result)
        print_table(headers, rows, right=range(result.kind != "soak", len(headers)))
    if output:
        result.write(output)
    if report:
        from launcher.tuning.report import render

        atomic.write_text(report, render(result))
