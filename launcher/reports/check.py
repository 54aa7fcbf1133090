"""`launch check`: validate profiles against the machines that they declare, on any machine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from launcher.engine.entrypoints.queries import device_facts, model_sizer
from launcher.errors import DoesNotFit, LaunchError, Problem, SettingsError
from launcher.hardware.detect import simulate
from launcher.planner import Planner
from launcher.planning.advice import CONTEXT, Change, advise
from launcher.planning.cluster.plan import longest_together
from launcher.planning.model_warning import ModelWarning
from launcher.planning.plan import ClusterPlan, MultiModelPlan, Plan, Sizer
from launcher.reports.profile_wording import as_profile_keys
from launcher.settings.documents import key_lines
from launcher.settings.layers import Layer, flag_layer
from launcher.settings.profiles import load_profile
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
    line: int  # in `file`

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

    lines_of = cache(key_lines)
    findings = []
    for name in dict.fromkeys(names):
        problems: list[tuple[Problem, int | None]] = []
        layer: Layer = {}
        try:
            profile = load_profile(name, name)
            layer = profile.layer
            has_model = any(
                key == "model.name" or is_table_key(key)
                for ancestor in profile.chain
                for key in ancestor.layer
            )
            wants_model = has_model or bool(profile.requires.model_dump(exclude_none=True))
            planner = Planner(simulate(profile), profile, (), {}, sizer() if wants_model else None)
            problems += _check_plan(
                planner, wants_model, INVALID if strict and wants_model else WARNING
            )
        except SettingsError as error:
            problems += [(problem, INVALID) for problem in error.problems]
        except LaunchError as error:
            problems.append((Problem(name, "model.name", str(error)), INVALID))
        for problem, status in problems:
            file = problem.where or name
            message = as_profile_keys(problem.message, layer)
            line = _find_line(lines_of(Path(file)), problem.key, message)
            findings.append(Finding(name, file, problem.key, message, status, line))
    return findings


def _find_line(lines: Mapping[str, int], key: str, message: str) -> int:
    """Return the line that a finding is about: that of its key, or of one that its message names.

    A key that has no line of its own, as in an inline table, gets that of its table.
    """
    if not key and (syntax_error := re.search(r"\(at line (\d+)", message)):
        return int(syntax_error[1])
    parts = key.split(".")
    tables = (".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1))
    inner_keys = (other for other in lines if other.startswith(f"{key}."))
    named = re.findall(r"\b[a-z_]+\.[a-z_]+", message)
    return next((lines[name] for name in (key, *inner_keys, *tables, *named) if name in lines), 1)


def _check_plan(
    planner: Planner, wants_model: bool, model_status: int
) -> Iterator[tuple[Problem, int | None]]:
    """Plan the planner's profile, and yield each problem with its status.

    `model_status` is the status for a model that could not be sized exactly, or would not start.
    """
    requires = planner.profile.requires
    # For one model, `_suggest` gives advice that also meets requires.concurrency.
    advice = bool(planner.tables())
    plan = planner.plan(size_default_model=wants_model, context=requires.context, advice=advice)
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
    if plan.multi_model:
        yield from (
            (Problem("", "models", note), NOTE) for note in _describe_groups(plan.multi_model)
        )
    if plan.cluster:
        yield from (
            (Problem("", "cluster.nodes", note), NOTE) for note in _describe_nodes(plan.cluster)
        )
    concurrency = requires.concurrency or 1
    if misfit := _find_misfit(plan, requires.context, concurrency):
        if not (plan.multi_model or plan.cluster or plan.fit.model_spec.unsupported_reason):
            misfit = replace(misfit, message=f"{misfit.message}\n{_suggest(planner, plan)}")
        yield misfit, NO_FIT
    if concurrency > plan.settings.batch.parallel:
        message = _exceeds(concurrency, plan.merged.name("batch.parallel"))
        yield Problem("", "requires.concurrency", message), INVALID


def _find_misfit(plan: Plan, required_context: int | None, concurrency: int) -> Problem | None:
    """Return the problem if the plan does not hold the requests that its profile requires."""
    estimate = plan.fit
    context = required_context or estimate.short_context
    if plan.multi_model and plan.multi_model.shortfall:
        return Problem("", "models", plan.multi_model.shortfall)
    if plan.model and plan.model.shortfall:
        key = "requires.context" if required_context else "model.name"
        return Problem("", key, plan.model.shortfall)
    if plan.cluster:
        max_context = longest_together([node.plan.fit for node in plan.cluster.nodes], concurrency)
        place = "on the nodes"
    else:
        max_context = estimate.longest_context(concurrency)
        budget = (plan.multi_model.default.plan if plan.multi_model else plan).budget
        is_capped = not estimate.within_kv_budget(context, concurrency)
        place = f"in {plan.merged.name('kv.budget') if is_capped else f'the budget of {budget}'}"
    if max_context >= context:
        return None
    message = (
        f"{concurrency} requests of {context:,} tokens do not fit {place}. For so many, "
        f"the longest context is {max_context:,}."
    )
    return Problem("", "requires.concurrency", message)


def _suggest(planner: Planner, plan: Plan) -> str:
    """List changes to a profile for one model, each of which makes it pass the check."""
    assert plan.model
    requires = planner.profile.requires

    def passes(change: Change) -> bool:
        context = change.get(CONTEXT, requires.context)
        settings = flag_layer({key: value for key, value in change.items() if key != CONTEXT})
        try:
            changed = planner.with_layer(settings).plan(context=context, advice=False)
        except SettingsError:
            return False
        return not _find_misfit(changed, context, requires.concurrency or 1)

    context = plan.model.context if plan.model.shortfall else plan.fit.short_context
    return advise(plan.fit, plan.merged, requires.context, requires.context or context, passes)


def _describe_groups(multi_model: MultiModelPlan) -> Iterator[str]:
    contexts = {entry.name: entry.plan.fit.longest_context() for entry in multi_model.members}
    for group in multi_model.together:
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
