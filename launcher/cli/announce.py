"""Summarise the plan that a command is about to run."""

from launcher.cli.render import console, print_warnings
from launcher.cli.sharing_view import describe_groups
from launcher.errors import LaunchError
from launcher.planner import Planner
from launcher.planning.plan import Plan
from launcher.settings.sizes import format_size


def announce(planner: Planner) -> Plan:
    """Make the plan that is about to run, check that it can, and summarise it on stderr."""
    if planner.hardware.mlx_problem:
        raise LaunchError(planner.hardware.mlx_problem)
    plan = planner.plan(leave_out_broken=True)
    problem = plan.model and plan.model.problem  # raised below, so not also a warning
    print_warnings([warning for warning in plan.warnings if warning != problem])
    plan.check_runs()
    machine = f"{plan.hardware.name} ({plan.hardware.backend.name}), profile {plan.profile}"
    budget = f"Budget {format_size(plan.budget.bytes)} = {plan.budget.arithmetic}"
    if multi_model := plan.multi_model:
        lines = [
            f"{member.name}: {_describe_weights(member.plan)}; {_describe_limits(member.plan)}"
            for member in multi_model.members
        ]
        ending = f"loaded at once: {describe_groups(multi_model.together)}"
    else:
        lines = [f"{plan.fit.model_spec.name}: {_describe_weights(plan)}"]
        ending = _describe_limits(plan)
    if cluster := plan.cluster:
        rank = plan.settings.cluster.rank or 0
        lines[0] += f", on rank {rank} of {len(cluster.nodes)}: {cluster.nodes[rank].part}"
    lines += [machine, f"{budget}; {ending}. `launch explain --all` shows the rest."]
    console(stderr=True).print("\n".join(lines), soft_wrap=True)
    return plan


def _describe_weights(plan: Plan) -> str:
    model_spec = plan.fit.model_spec
    precision = model_spec.quantization or model_spec.dtype
    return f"{format_size(model_spec.weights_bytes)} of weights, {precision}"


def _describe_limits(plan: Plan) -> str:
    return f"{plan.settings.batch.parallel} at once, context {plan.settings.kv.max_context:,}"
