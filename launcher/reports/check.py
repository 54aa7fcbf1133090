"""Validating profiles against the machines that they declare, whatever machine this is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from launcher.engine.entrypoints.queries import device_facts, model_sizer
from launcher.errors import DoesNotFit, LaunchError, Problem, SettingsError
from launcher.hardware.detect import simulate
from launcher.planner import SIZING_SKIPPED, Planner
from launcher.planning.cluster.plan import longest_together
from launcher.planning.derive import ROUGH
from launcher.planning.plan import ClusterPlan, MultiModelPlan, Plan, Sizer
from launcher.settings.profiles import Profile, load_profile
from launcher.settings.sizes import format_size
from launcher.settings.table_keys import is_table_key

NOTE, WARNING, INVALID, NO_FIT = None, 0, SettingsError.exit_status, DoesNotFit.exit_status


@dataclass(frozen=True)
class Finding:
    checked: str  # the profile that was named
    file: str  # where the fault is, which may be a parent
    key: str
    message: str
    status: int | None  # None where it only informs

    @property
    def severity(self) -> str:
        return "error" if self.status else "notice" if self.status is None else "warning"


def check_profiles(names: Sequence[str], environ: Mapping[str, str], strict: bool) -> list[Finding]:
    """The environment's settings and the config files play no part: CI must see what users will."""

    @cache
    def sizer() -> Sizer | None:
        return None if "error" in device_facts(environ) else model_sizer(environ)

    findings = []
    for name in dict.fromkeys(names):
        found: list[tuple[Problem, int | None]] = []
        try:
            profile = load_profile(name, name)
            has_model = any(
                key == "model.name" or is_table_key(key)
                for each in profile.chain
                for key in each.layer
            )
            wants_model = has_model or bool(profile.requires.model_dump(exclude_none=True))
            planner = Planner(simulate(profile), profile, (), {}, sizer() if wants_model else None)
            plan = planner.plan(size_default_model=wants_model, context=profile.requires.context)
            found += _judge(plan, profile, INVALID if strict and wants_model else WARNING)
        except SettingsError as error:
            found += [(problem, INVALID) for problem in error.problems]
        except LaunchError as error:
            found.append((Problem(name, "model.name", str(error)), INVALID))
        findings += [
            Finding(name, p.where or name, p.key, p.message, status) for p, status in found
        ]
    return findings


def _judge(plan: Plan, profile: Profile, unsized: int) -> Iterator[tuple[Problem, int | None]]:
    """`unsized` is the status of a model that could not be sized exactly, or would not start."""
    plans = [each.plan for each in plan.lineup.members] if plan.lineup else [plan]
    problems = [each.model.problem for each in plans if each.model and each.model.problem]
    for warning in plan.warnings:
        inexact = warning.endswith((SIZING_SKIPPED, ROUGH, *problems))
        yield Problem("", "model.name" if inexact else "", warning), unsized if inexact else WARNING
    if plan.model is None:
        for key in ("allocator.cache_limit", "prompt_cache.limit", "kv.budget"):
            if (origin := plan.merged[key]).value and origin.value > plan.budget.bytes:
                message = _exceeds(format_size(origin.value), f"the budget of {plan.budget}")
                yield Problem(origin.where, key, message), NO_FIT
        return
    fit, requires = plan.fit, profile.requires
    context, concurrency = requires.context or fit.short_context, requires.concurrency or 1
    if plan.lineup:
        yield from ((Problem("", "models", each), NOTE) for each in _groups(plan.lineup))
    if plan.cluster:
        yield from ((Problem("", "cluster.nodes", each), NOTE) for each in _nodes(plan.cluster))
    fits = [node.plan.fit for node in plan.cluster.nodes] if plan.cluster else []
    if plan.lineup and plan.lineup.shortfall:
        yield Problem("", "models", plan.lineup.shortfall), NO_FIT
    elif plan.model.shortfall:
        yield (
            Problem(
                "", "requires.context" if requires.context else "model.name", plan.model.shortfall
            ),
            NO_FIT,
        )
    elif fits and (most := longest_together(fits, concurrency)) < context:
        message = (
            f"{concurrency} requests of {context:,} tokens do not fit on the nodes. For so many, "
            f"the longest context is {most:,}."
        )
        yield Problem("", "requires.concurrency", message), NO_FIT
    elif not fit.holds(context, concurrency):
        default = plan.lineup.default.plan if plan.lineup else plan
        capped = not fit.within_kv_budget(context, concurrency)
        limit = plan.merged.name("kv.budget") if capped else f"the budget of {default.budget}"
        message = (
            f"{concurrency} requests of {context:,} tokens do not fit in {limit}. For so many, "
            f"the longest context is {fit.longest_context(concurrency):,}."
        )
        yield Problem("", "requires.concurrency", message), NO_FIT
    if concurrency > plan.settings.batch.parallel:
        message = _exceeds(concurrency, plan.merged.name("batch.parallel"))
        yield Problem("", "requires.concurrency", message), INVALID


def _groups(lineup: MultiModelPlan) -> Iterator[str]:
    contexts = {each.name: each.plan.fit.longest_context() for each in lineup.members}
    for group in lineup.together:
        names = ", ".join(f"{name} with {contexts[name]:,} tokens" for name in group)
        yield f"{'These fit together' if group[1:] else 'This fits alone'}: {names}."


def _nodes(cluster: ClusterPlan) -> Iterator[str]:
    for node in cluster.nodes:
        plan, ledger = node.plan, node.plan.model.ledger if node.plan.model else ()
        lines = ", ".join(f"{line.name} {format_size(line.bytes)}" for line in ledger if line.bytes)
        limits = f" It limits the context to {cluster.max_context:,} tokens."
        yield (
            f"{plan.settings.cluster.name(node.rank).capitalize()} has {node.part} in "
            f"{format_size(plan.budget.bytes)}: {lines}.{limits * (node.rank == cluster.limiting)}"
        )


def _exceeds(value: object, limit: str) -> str:
    return f"{value} is more than {limit}. Raise that, or lower this."
