"""`launch check`: validate profiles against the machines that they declare, on any machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from launcher.engine.entrypoints.queries import device_facts, model_sizer
from launcher.errors import DoesNotFit, LaunchError, Problem, SettingsError
from launcher.hardware.detect import simulate
from launcher.planner import Planner
from launcher.planning.cluster.plan import longest_together
from launcher.planning.model_warning import ModelWarning
from launcher.planning.plan import ClusterPlan, MultiModelPlan, Plan, Sizer
from launcher.settings.profiles import Profile, load_profile
from launcher.settings.sizes import format_size
from launcher.settings.table_keys import is_table_key

# The status of a finding is the exit status that it causes.
NOTE = None
WARNING = 0
INVALID = SettingsError.exit_status
NO_FIT = DoesNotFit.exit_status


@dataclass(frozen=True)
class Finding:
    """One error, warning or notice about a profile."""

    checked: str  # the profile that was named
    file: str  # where the fault is, which may be a profile that `checked` extends
    key: str
    message: str
    status: int | None  # None for a notice

    @property
    def severity(self) -> str:
        if self.status is None:
            return "notice"
        return "error" if self.status else "warning"


def check_profiles(names: Sequence[str], environ: Mapping[str, str], strict: bool) -> list[Finding]:
    """Plan each profile on its declared hardware, and return all that is wrong with it.

    Config files and settings in the environment are ignored, so that CI sees what users will.
    """

    @cache
    def sizer() -> Sizer | None:
        return None if "error" in device_facts(environ) else model_sizer(environ)

    findings = []
    for name in dict.fromkeys(names):
        problems: list[tuple[Problem, int | None]] = []
        try:
            profile = load_profile(name, name)
            has_model = any(
                key == "model.name" or is_table_key(key)
                for ancestor in profile.chain
                for key in ancestor.layer
            )
            wants_model = has_model or bool(profile.requires.model_dump(exclude_none=True))
            planner = Planner(simulate(profile), profile, (), {}, sizer() if wants_model else None)
            plan = planner.plan(size_default_model=wants_model, context=profile.requires.context)
            problems += _check_plan(plan, profile, INVALID if strict and wants_model else WARNING)
        except SettingsError as error:
            problems += [(problem, INVALID) for problem in error.problems]
        except LaunchError as error:
            problems.append((Problem(name, "model.name", str(error)), INVALID))
        findings += [
            Finding(name, problem.where or name, problem.key, problem.message, status)
            for problem, status in problems
        ]
    return findings


def _check_plan(
    plan: Plan, profile: Profile, model_status: int
) -> Iterator[tuple[Problem, int | None]]:
    """Yield each problem with a plan, and its status.

    `model_status` is the status for a model that could not be sized exactly, or would not start.
    """
    for warning in plan.warnings:
        if isinstance(warning, ModelWarning):
            yield Problem("", "model.name", warning), model_status
        else:
            yield Problem("", "", warning), WARNING
    if plan.model is None:
        for key in ("allocator.cache_limit", "prompt_cache.limit", "kv.budget"):
            origin = plan.merged[key]
            if origin.value and origin.value > plan.budget.bytes:
                message = _exceeds(format_size(origin.value), f"the budget of {plan.budget}")
                yield Problem(origin.where, key, message), NO_FIT
        return
    estimate = plan.fit
    requires = profile.requires
    context = requires.context or estimate.short_context
    concurrency = requires.concurrency or 1
    if plan.lineup:
        yield from ((Problem("", "models", note), NOTE) for note in _describe_groups(plan.lineup))
    if plan.cluster:
        yield from (
            (Problem("", "cluster.nodes", note), NOTE) for note in _describe_nodes(plan.cluster)
        )
    node_estimates = [node.plan.fit for node in plan.cluster.nodes] if plan.cluster else []
    if plan.lineup and plan.lineup.shortfall:
        yield Problem("", "models", plan.lineup.shortfall), NO_FIT
    elif plan.model.shortfall:
        key = "requires.context" if requires.context else "model.name"
        yield Problem("", key, plan.model.shortfall), NO_FIT
    elif (
        node_estimates and (max_context := longest_together(node_estimates, concurrency)) < context
    ):
        message = (
            f"{concurrency} requests of {context:,} tokens do not fit on the nodes. For so many, "
            f"the longest context is {max_context:,}."
        )
        yield Problem("", "requires.concurrency", message), NO_FIT
    elif not estimate.holds(context, concurrency):
        default = plan.lineup.default.plan if plan.lineup else plan
        capped = not estimate.within_kv_budget(context, concurrency)
        limit = plan.merged.name("kv.budget") if capped else f"the budget of {default.budget}"
        message = (
            f"{concurrency} requests of {context:,} tokens do not fit in {limit}. For so many, "
            f"the longest context is {estimate.longest_context(concurrency):,}."
        )
        yield Problem("", "requires.concurrency", message), NO_FIT
    if concurrency > plan.settings.batch.parallel:
        message = _exceeds(concurrency, plan.merged.name("batch.parallel"))
        yield Problem("", "requires.concurrency", message), INVALID


def _describe_groups(lineup: MultiModelPlan) -> Iterator[str]:
    contexts = {entry.name: entry.plan.fit.longest_context() for entry in lineup.members}
    for group in lineup.together:
        names = ", ".join(f"{name} with {contexts[name]:,} tokens" for name in group)
        yield f"{'These fit together' if len(group) > 1 else 'This fits alone'}: {names}."


def _describe_nodes(cluster: ClusterPlan) -> Iterator[str]:
    for node in cluster.nodes:
        plan = node.plan
        ledger = node.plan.model.ledger if node.plan.model else ()
        lines = ", ".join(f"{line.name} {format_size(line.bytes)}" for line in ledger if line.bytes)
        text = (
            f"{plan.settings.cluster.name(node.rank).capitalize()} has {node.part} in "
            f"{format_size(plan.budget.bytes)}: {lines}."
        )
        if node.rank == cluster.limiting:
            text += f" It limits the context to {cluster.max_context:,} tokens."
        yield text


def _exceeds(value: object, limit: str) -> str:
    return f"{value} is more than {limit}. Raise that, or lower this."
