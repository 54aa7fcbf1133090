"""`launch serve`."""

import click

from launcher.cli.options import PlanCommand, gather_planner


@click.command(cls=PlanCommand, epilog="Example: launch serve ./my-model --port 9000")
@click.argument("model", required=False)
def serve(model: str | None) -> None:
    """Print a short plan, then serve it over HTTP. MODEL is the same as --model."""
    from launcher.cli.announce import announce

    plan = announce(gather_planner(model=model))
    if plan.settings.cluster.rank:
        from server.follower import follow as run
    else:
        from server.run import serve as run
    run(plan)
