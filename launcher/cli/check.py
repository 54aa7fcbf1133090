"""`launch check`: validate profiles, for example in CI."""

import json
import os
import sys
from dataclasses import asdict

import click

from launcher.cli.options import json_option


@click.command(epilog="Example: launch check --strict profiles/*.toml")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--strict", is_flag=True, help="Also fail if a model cannot be sized or served.")
@click.option(
    "--format", "output_format", type=click.Choice(["text", "json", "github"]), default="text"
)
@json_option
def check(files: tuple[str, ...], strict: bool, output_format: str, as_json: bool) -> None:
    """Validate profiles against the hardware that they declare. It needs no GPU."""
    from launcher.reports.check import check_profiles

    findings = check_profiles(files, os.environ, strict)
    status = min((finding.status for finding in findings if finding.status), default=0)
    if as_json or output_format == "json":
        findings_by_kind: dict[str, list[object]] = {"problems": [], "notices": []}
        for finding in findings:
            kind = "notices" if finding.status is None else "problems"
            findings_by_kind[kind].append(asdict(finding) | {"severity": finding.severity})
        click.echo(json.dumps({"schema": 1, "ok": not status, **findings_by_kind}, indent=2))
        sys.exit(status)
    for finding in findings:
        if output_format == "github":
            file = _escape(finding.file, "%:,")
            title = _escape(finding.key or "profile", "%:,")
            where = f"file={file},line={finding.line},title={title}"
            click.echo(f"::{finding.severity} {where}::{_escape(finding.message, '%')}")
        else:
            parts = (f"{finding.file}:{finding.line}", finding.severity, finding.key)
            click.echo(": ".join(filter(None, (*parts, finding.message))))
    if output_format == "text":
        failed = {finding.checked for finding in findings if finding.status}
        click.echo(f"{len(set(files) - failed)} ok, {len(failed)} failed")
    sys.exit(status)


def _escape(text: str, special: str) -> str:
    """Percent-encode text for a GitHub workflow command, so that it cannot start another one."""
    return "".join(f"%{ord(char):02X}" if char in f"{special}\r\n" else char for char in text)
