"""`launch explain`: print the plan without running it."""

import json

import click

from launcher.cli.options import (
    WEIGHT_BITS,
    PlanCommand,
    chip_option,
    gather_planner,
    json_option,
    simulate_option,
)
from launcher.errors import LaunchError


@click.command(cls=PlanCommand, epilog="Example: launch explain ./my-model --context 32768")
@click.argument("model", required=False)
@json_option
@simulate_option
@chip_option
@click.option(
    "--all", "everything", is_flag=True, help="List every setting, not only those chosen."
)
@click.option("--bits", type=WEIGHT_BITS, help="Size the model as if mlx-lm had quantized it.")
@click.option(
    "--context", type=click.IntRange(1), metavar="N", help="Size one request of N tokens."
)
@click.option(
    "--media-tokens",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Also charge the encoders and N image or audio tokens, as another engine would.",
)
def explain(
    model: str | None,
    as_json: bool,
    simulate: bool,
    chip: float | str | None,
    everything: bool,
    bits: str | None,
    context: int | None,
    media_tokens: int,
) -> None:
    """Show whether a model fits, its speed, its memory, and each setting's source.

    MODEL is the same as --model. No weights are downloaded or loaded.
    """
    from launcher.reports.explain import explain as describe

    planner = gather_planner(simulate=simulate, model=model).with_chip(chip)
    planner = planner.quantized(int(bits) if bits else None)
    plan = planner.plan(
        size_default_model=bool(context or media_tokens or bits),
        context=context,
        media_tokens=media_tokens,
    )
    if as_json:
        click.echo(json.dumps(describe(plan), indent=2))
    else:
        from launcher.cli.plan_view import print_plan

        print_plan(describe(plan), everything)
    if plan.hardware.mlx_problem and plan.merged.set_by_user("model.name"):
        raise LaunchError(plan.hardware.mlx_problem)
    plan.check_fits()
