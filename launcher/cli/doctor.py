"""`launch doctor`: check this machine's set-up."""

import json
import os
import sys
from dataclasses import asdict

import click

from launcher.cli.measuring import progress
from launcher.cli.options import json_option


@click.command()
@click.option(
    "--verify",
    is_flag=True,
    help="Also test the engine and the budget on tiny random models, for a bug report.",
)
@json_option
def doctor(verify: bool, as_json: bool) -> None:
    """Find what is wrong with this machine, and print each fix. It changes nothing."""
    from launcher.cli.render import console
    from launcher.doctor.checks import diagnose, large_processes, other_launches
    from launcher.engine.entrypoints.queries import device_facts
    from launcher.hardware.detect import detect, this_host

    host = this_host(device_facts(os.environ))
    hardware = detect(host)
    checks = diagnose(host, hardware, os.environ, large_processes(host, hardware))
    checks.append(other_launches(hardware, os.environ))
    if verify:
        from launcher.doctor import selftest

        if not hardware.mlx_problem:
            checks += selftest.verify(os.environ, progress)
        checks = selftest.report(checks)
    if as_json:
        click.echo(json.dumps({"schema": 1, "checks": list(map(asdict, checks))}, indent=2))
    else:
        colours = {"ok": "green", "warning": "yellow", "error": "red"}
        for check in checks:
            console().print(f"{check.status:8}", style=colours[check.status], end="")
            console().print(f"{check.topic}: {check.message}", soft_wrap=True)
        print(f"\n{_verdict([check.status for check in checks])}")
    sys.exit(1 if any(check.status == "error" for check in checks) else 0)


def _verdict(statuses: list[str]) -> str:
    if "error" in statuses:
        return "Not ready: fix each error above."
    if "warning" in statuses:
        return "Ready to serve, though each warning above costs speed or memory, or is a risk."
    return "Ready to serve. `launch fit` ranks good models for this machine."
