"""`launch explain`."""

import json

import click

from launcher.cli.options import PlanCommand, gather_planner, json_option, simulate_option
from launcher.errors import LaunchError


@click.command(cls=PlanCommand, epilog="Example: launch explain --model ./my-model --context 32768")
@json_option
@simulate_option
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
def explain(as_json: bool, simulate: bool, context: int | None, media_tokens: int) -> None:
    """Print the plan, with every value's source. No weights are loaded."""
    from launcher.planning.document import explain as describe

    plan = gather_planner(simulate=simulate).plan(
        size_default_model=bool(context or media_tokens), context=context, media_tokens=media_tokens
    )
    if as_json:
        click.echo(json.dumps(describe(plan), indent=2))
    else:
        from launcher.cli.render import print_plan

        print_plan(describe(plan))
    if plan.hardware.mlx_problem and plan.merged.set_by_user("model.name"):
        raise LaunchError(plan.hardware.mlx_problem)
    plan.check_fits()
