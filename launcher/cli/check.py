"""`launch check`."""

import json
import os
import sys
from dataclasses import asdict

import click

from launcher.cli.options import json_option


@click.command(epilog="Example: launch check --strict profiles/*.toml")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--strict", is_flag=True, help="Fail when a model could not be sized.")
@click.option("--format", "form", type=click.Choice(["text", "json", "github"]), default="text")
@json_option
def check(files: tuple[str, ...], strict: bool, form: str, as_json: bool) -> None:
    """Validate profiles against the hardware that they declare. It needs no GPU."""
    from launcher.reports.check import check_profiles

    findings = check_profiles(files, os.environ, strict)
    status = min((each.status for each in findings if each.status), default=0)
    if as_json or form == "json":
        lists: dict[str, list[object]] = {"problems": [], "notices": []}
        for each in findings:
            kind = "notices" if each.status is None else "problems"
            lists[kind].append(asdict(each) | {"severity": each.severity})
        click.echo(json.dumps({"schema": 1, "ok": not status, **lists}, indent=2))
        sys.exit(status)
    for each in findings:
        if form == "github":
            where = (
                f"file={_escape(each.file, '%:,')},title={_escape(each.key or 'profile', '%:,')}"
            )
            click.echo(f"::{each.severity} {where}::{_escape(each.message, '%')}")
        else:
            click.echo(": ".join(filter(None, (each.file, each.severity, each.key, each.message))))
    if form == "text":
        failed = {each.checked for each in findings if each.status}
        click.echo(f"{len(set(files) - failed)} ok, {len(failed)} failed")
    sys.exit(status)


def _escape(text: str, special: str) -> str:
    """As GitHub's workflow commands want it, so that no text can start a command of its own."""
    return "".join(f"%{ord(c):02X}" if c in f"{special}\r\n" else c for c in text)
