"""`launch export`: translate the plan into another engine's command line."""

import click

from launcher.cli.options import PlanCommand, gather_planner, one_model, simulate_option


@click.command(cls=PlanCommand, epilog="Example: launch export vllm --profile gb10-122g --simulate")
@click.argument(
    "target", type=click.Choice(["env", "vllm", "vllm-mlx", "mlxcel", "mlx-lm", "llama.cpp"])
)
@simulate_option
def export(target: str, simulate: bool) -> None:
    """Print the plan as another engine's command. Comments list what it cannot enforce."""
    from launcher.cli.render import print_warnings
    from launcher.reports.export import export as translate
    from launcher.reports.export import export_warnings

    planner = one_model(gather_planner(simulate=simulate))
    # These engines have their own GPU support, so plan for the GPU even if our MLX cannot use it.
    if planner.hardware.idle_gpu and target in ("vllm", "mlxcel", "llama.cpp"):
        planner = planner.on(planner.hardware.idle_gpu)
    plan = planner.plan(size_default_model=False)
    print_warnings([*plan.warnings, *export_warnings(plan, target)])
    click.echo(translate(plan, target))
    plan.check_fits()
