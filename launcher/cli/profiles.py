"""`launch profiles`: list, show and save profiles."""

import dataclasses
import json
from pathlib import Path

import click

from launcher.cli.options import (
    PlanCommand,
    check_not_config,
    gather_planner,
    json_option,
    simulate_option,
)


@click.group(
    invoke_without_command=True, epilog="Example: launch profiles save mine.toml --parallel 8"
)
@json_option
@click.pass_context
def profiles(context: click.Context, as_json: bool) -> None:
    """List the shipped profiles. A star marks the one that fits this machine."""
    if context.invoked_subcommand:
        return
    from launcher.cli.render import print_table
    from launcher.hardware.detect import own_profile
    from launcher.settings.profiles import shipped_profiles

    detected = own_profile(gather_planner().hardware)
    ordered = sorted(
        shipped_profiles().values(),
        key=lambda profile: (profile.hardware.family, len(profile.chain), profile.hardware.memory),
    )
    rows = [
        (
            profile.name == detected.name,
            profile.name,
            profile.header.basis,
            profile.header.description,
        )
        for profile in ordered
    ]
    if as_json:
        keys = ("fits", "name", "basis", "description")
        click.echo(json.dumps([dict(zip(keys, row, strict=True)) for row in rows], indent=2))
    else:
        starred = [("*" if fits else "", *columns) for fits, *columns in rows]
        print_table(["", "Profile", "Basis", "For"], starred)


@profiles.command()
@click.argument("name")
def show(name: str) -> None:
    """Print a profile with its reasons, after the profiles that it extends. Keys are masked."""
    from launcher.settings.profiles import load_profile

    for profile in load_profile(name, "").chain:
        click.echo(f"# {profile.name}\n{profile.masked_text().rstrip()}\n")


@profiles.command(cls=PlanCommand)
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@simulate_option
def save(file: Path, simulate: bool) -> None:
    """Write what the config files, the variables and these flags set, as a profile."""
    from launcher.hardware.detect import declare
    from launcher.settings.profiles import Header
    from launcher.settings.saving import layer_values, save_profile

    check_not_config(file)
    planner = dataclasses.replace(gather_planner(), sizer=None)
    # Settings that are prepared for another machine keep that machine's [hardware].
    is_foreign = simulate or planner.profile.hardware.family not in (None, planner.hardware.family)
    target = planner.simulated() if is_foreign else planner
    target.plan(size_default_model=False)  # raises if the settings are invalid
    header = Header() if is_foreign else Header(hardware=declare(planner.hardware))
    save_profile(file, planner.profile, header, layer_values(planner.layers))
    click.echo(f"Wrote {file}. Use it with --profile.", err=True)


@profiles.command()
def schema() -> None:
    """Print the JSON Schema of profiles and config files, for editors."""
    from launcher.settings.reference import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
