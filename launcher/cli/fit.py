"""`launch fit`: show which models fit on which machines, and how fast they would be."""

import json
from typing import Any

import click

from launcher.cli.options import (
    WEIGHT_BITS,
    PlanCommand,
    chip_option,
    gather_planner,
    given_value,
    json_option,
    profile_names,
)
from launcher.settings.declarations import DECLARATIONS


class _FitCommand(PlanCommand):
    """Takes models as arguments and a repeatable --profile, in place of the usual flags."""

    left_out = ("profile", "only", "model.name")


def _parse_bits(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    return [int(WEIGHT_BITS.convert(part.strip(), option, context)) for part in parts]


@click.command(cls=_FitCommand, epilog="Example: launch fit Qwen/Qwen3-30B-A3B --bits 4,8")
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--bits",
    callback=_parse_bits,
    metavar="N,...",
    help="Size each model as if mlx-lm had quantized it to these bits.",
)
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    metavar="NAME",
    shell_complete=profile_names,
    help="A machine to plan for; repeat it for several. "
    "Default: this one, and for a MODEL also every shipped profile.",
)
@chip_option
@json_option
def fit(
    models: tuple[str, ...],
    bits: list[int],
    profiles: tuple[str, ...],
    chip: float | str | None,
    as_json: bool,
) -> None:
    """Show which models fit, and how fast they would be. Nothing large is downloaded.

    With no MODEL, it ranks a short list of good ones for this machine. With some, it gives the
    longest context and an estimate of speed, here and on other machines.
    """
    from launcher.cli.fit_view import print_shortlist, print_survey
    from launcher.reports.fit import fit_report

    if given_value("model.name"):
        raise click.UsageError("Name the models as arguments, not with --model.")
    names = [*filter(None, [given_value("profile")]), *profiles]
    if models:
        document = fit_report(gather_planner(), models, bits, names, chip)
    else:
        document = _rank_shortlist(bits, names, chip)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    elif models:
        print_survey(document)
    else:
        print_shortlist(document)


def _rank_shortlist(
    bits: list[int], profiles: list[str], chip: float | str | None
) -> dict[str, Any]:
    """Rank the list for this machine, or for the machine of the one profile that was named."""
    from launcher.reports.shortlist import SIZED_WITH, shortlist_report

    flags = [DECLARATIONS[key].flag for key in SIZED_WITH if given_value(key)]
    if bits or flags:
        flag = "--bits" if bits else flags[0]
        raise click.UsageError(f"{flag} needs a model: launch fit MODEL {flag} ...")
    if len(set(profiles)) > 1:
        raise click.UsageError("The list is ranked for one machine. Give --profile once.")
    planner = gather_planner(profile=next(iter(profiles), None), simulate=bool(profiles))
    return shortlist_report(planner.with_chip(chip))
