"""The Plan: everything that will run, decided once and then frozen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from launcher.errors import DoesNotFit, LaunchError, Problem, SettingsError
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec
from launcher.memory.pooling_spec import Task
from launcher.planning import derive, disk_cache, pooling, request_defaults
from launcher.planning.advice import CONTEXT, Change, advise
from launcher.planning.budget import Budget, make_budget
from launcher.planning.cluster import rules
from launcher.planning.cpu_kernels import may_widen, needs_float32
from launcher.planning.draft_head import choose_head
from launcher.planning.environment import misread_variables, mlx_environment
from launcher.planning.ledger import Line
from launcher.planning.ledger_builder import default_context, make_ledger, media_lines
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.planning.model_warning import ModelWarning
from launcher.planning.shortfall import (
    crowding_warnings,
    find_excess,
    find_shortfall,
    find_shortfall_now,
)
from launcher.planning.vision import choose_vision
from launcher.settings.layers import Origin, flag_layer, unknown_variables
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import Settings

# Takes a model's name and dtypes (None is the checkpoint's), and returns a spec for each dtype.
Sizer = Callable[[str, Sequence[str | None], Settings], list[ModelSpec]]
Sized = tuple[list[ModelSpec], list[ModelSpec]]  # the model's specs, and the draft model's
_API_CLASSES = {"generate": "Generator", "embed": "Embedder", "rerank": "Reranker"}  # by task


@dataclass(frozen=True)
class ModelPlan:
    """How one model uses its budget. `shortfall` says why it does not fit, if it does not."""

    fit: MemoryEstimate
    context: int  # the length that the ledger is drawn for
    ledger: tuple[Line, ...]
    shortfall: str | None

    @property
    def problem(self) -> str | None:
        """The reason that the model cannot be served even if it fits, or None."""
        estimate = self.fit
        if estimate.model_spec.unsupported_reason:
            return estimate.model_spec.unsupported_reason
        if estimate.model_spec.lacks_tokenizer and not estimate.settings.cluster.rank:
            return (
                f"{estimate.model_spec.name} has no tokenizer.json. Copy the tokenizer's files "
                "from the model's release."
            )
        for model_spec in (costs.model_spec for costs in (estimate.costs, estimate.draft) if costs):
            if model_spec.unreadable:
                return (
                    f"{model_spec.name} keeps its weights in {model_spec.unreadable}, and mlx-lm "
                    "reads only model*.safetensors. Name a release that has those; mlx-community "
                    "on the hub has most."
                )
            if (
                needs_float32(model_spec, estimate.hardware, estimate.settings)
                and model_spec.dtype != "float32"
            ):
                is_draft = model_spec is not estimate.model_spec
                whose = "The draft model's unquantized" if is_draft else "Unquantized"
                return f"{whose} experts run only in float32 here. Use --dtype float32."
        return None


@dataclass(frozen=True)
class ModelEntry:
    """One model of a multi-model plan."""

    name: str  # what clients send as `model`
    default: bool
    pinned: bool
    aliases: tuple[str, ...]  # shell patterns for other names that clients may send
    plan: "Plan"  # the plan of its engine, whose budget is the model's share
    max_loan_bytes: int = 0  # the most that its prompt cache borrows beyond the share
    fault: str | None = None  # why the server starts without it; `plan` then has no model


@dataclass(frozen=True)
class MultiModelPlan:
    """How several models share one budget."""

    members: tuple[ModelEntry, ...]
    ledger: tuple[Line, ...]  # the HTTP server's memory, which all models share
    shareable_bytes: int  # the rest of the budget, which bounds the shares of the loaded models
    together: tuple[tuple[str, ...], ...]  # the largest sets that can be loaded at once
    shortfall: str | None
    left_out: tuple[ModelEntry, ...] = ()  # a server starts without them, and fails their requests

    @property
    def default(self) -> ModelEntry:
        """The default model, or the first one if the default was left out."""
        return next((member for member in self.members if member.default), self.members[0])


@dataclass(frozen=True)
class NodePlan:
    """One node of a cluster's plan."""

    rank: int
    profile: str  # the profile that declares the node's hardware
    plan: "Plan"  # for the node's part of the model

    @property
    def part(self) -> str:
        """A phrase for the part of the model that this node holds."""
        model_spec = self.plan.fit.model_spec
        num_nodes = len(self.plan.settings.cluster.nodes)
        if not model_spec.segments:
            return f"1/{num_nodes} of each layer"
        return f"layers {model_spec.layers[0]}-{model_spec.layers[-1]}"


@dataclass(frozen=True)
class ClusterPlan:
    """How one model is split across several nodes."""

    nodes: tuple[NodePlan, ...]
    terms: Mapping[str, str]  # the values on which all ranks must agree
    model_spec: ModelSpec | None = None  # of the whole model
    limiting: int | None = None  # the rank that limits the context, if one does
    max_context: int = 0
    max_context_parallel: int = 0


@dataclass(frozen=True)
class Plan:
    """The machine, the final settings with their origins, the budget and the model's ledger."""

    hardware: Hardware
    profile: str
    merged: ResolvedSettings = field(repr=False)
    budget: Budget
    environment: Mapping[str, Origin]
    model: ModelPlan | None  # None until a model is sized
    warnings: tuple[str, ...]
    inherited: Mapping[str, str] = field(repr=False)  # the environment when the plan was made
    # Set with [models]. The fields above, except the budget, then describe the default model.
    multi_model: MultiModelPlan | None = None
    # Set with cluster.nodes. The fields above then describe this rank.
    cluster: ClusterPlan | None = None

    @property
    def settings(self) -> Settings:
        return self.merged.settings

    @property
    def fit(self) -> MemoryEstimate:
        """The model's memory estimate. Raises LaunchError if no model was sized."""
        if self.model is None:
            raise LaunchError(self.hardware.mlx_problem or "This plan has no model. Name one.")
        return self.model.fit

    @property
    def engine_environ(self) -> dict[str, str]:
        """The environment for the engine process: the inherited one, with the planned MLX_*."""
        inherited = {
            name: value for name, value in self.inherited.items() if not name.startswith("MLX_")
        }
        return inherited | {name: origin.value for name, origin in self.environment.items()}

    @property
    def engine_plans(self) -> list["Plan"]:
        """The plan of each engine on this machine: one for each of [models], or this one."""
        members = self.multi_model.members if self.multi_model else ()
        return [member.plan for member in members] or [self]

    def check_fits(self) -> None:
        """Raise DoesNotFit if the plan exceeds its budget."""
        planned = self.multi_model or self.model
        if planned and planned.shortfall:
            raise DoesNotFit(planned.shortfall)

    def check_runs_when_idle(self) -> None:
        """Raise unless this plan could start on this machine if no other program held memory."""
        if self.cluster:
            rules.check_start(self.merged)
        for plan in self.engine_plans:
            plan.check_servable()
        self.check_fits()

    def check_runs(self) -> None:
        """Raise unless this plan can start on this machine at this moment."""
        self.check_runs_when_idle()
        members = self.multi_model.members if self.multi_model else ()
        always_loaded = [member.plan for member in members if member.pinned] if members else [self]
        for plan in always_loaded:
            if shortfall := find_shortfall_now(plan.fit):
                raise DoesNotFit(shortfall)

    def check_runs_in_process(self, task: Task) -> None:
        """Raise unless the Python API's class for `task` can run this plan now."""
        if self.multi_model:
            names = ", ".join(member.name for member in self.multi_model.members)
            message = (
                f"{_API_CLASSES[task]} runs one model. Give make_plan `only`, with one of {names}."
            )
            raise SettingsError(Problem("", "models", message))
        if self.cluster:
            raise LaunchError("A cluster runs only as a server. Give each node its --rank.")
        model_spec = self.fit.model_spec
        if model_spec.task != task:
            raise LaunchError(
                f"The task of {model_spec.name} is {model_spec.task} (model.task), not {task}. "
                f"Use launcher.{_API_CLASSES[model_spec.task]}."
            )
        self.check_runs()

    def check_generates(self, user: str) -> None:
        """Raise if the model embeds or reranks, which `user` (a command or an engine) cannot do."""
        if self.model and self.fit.model_spec.pooling:
            model_spec = self.fit.model_spec
            message = (
                f"{user} is for models that generate, and the task of {model_spec.name} is "
                f"{model_spec.task}. `launch serve` runs it, and `launch bench` measures it."
            )
            raise SettingsError(Problem("", "", message))

    def check_servable(self) -> None:
        """Raise if the plan is simulated, or if its model cannot be served at any budget."""
        if self.hardware.simulated:
            raise LaunchError("A simulated plan cannot run. Make it without `simulate`.")
        if self.model and self.model.problem:
            raise LaunchError(self.model.problem)


def build_plan(
    hardware: Hardware,
    profile: str,
    resolved: ResolvedSettings,
    *,
    environ: Mapping[str, str],
    cache_folder: Path,
    sizer: Sizer | None,
    context: int | None = None,
    media_tokens: int = 0,
    advice: bool = True,
    warnings: Sequence[str] = (),
    share: int | None = None,
    sized: Sized | None = None,
) -> Plan:
    """Build the plan of one engine. Without a `sizer`, the plan has no model.

    `share` is the budget in bytes of one engine among several. `sized` replaces the sizer's result
    with one cluster node's part of the model.
    """
    resolved = disk_cache.with_folder(resolved, cache_folder)
    request_defaults.check_chat_template(resolved)
    underived = resolved
    resolved, budget, machine_warnings = resolve_for_machine(resolved, hardware)
    if share is not None:
        budget = budget.share(share)
        if resolved["memory.wired_limit"].value and not resolved.set_by_user("memory.wired_limit"):
            resolved = resolved.derive("memory.wired_limit", share, "the model's share")
    all_warnings = [*hardware.warnings, *warnings, *machine_warnings]
    all_warnings += (
        derive.doubtful_value_warnings(resolved)
        + unknown_variables(environ)
        + misread_variables(environ)
    )
    model = None
    if sizer:
        sized = sized or size_models(resolved, hardware, sizer)
        resolved, estimate, model_warnings = _resolve_for_model(
            resolved, hardware, budget, sized, share is None
        )
        all_warnings += model_warnings + crowding_warnings(estimate)
        model = _plan_model(resolved, estimate, budget, context, media_tokens)
        # An unsupported model already has a warning, from `derive.for_model`.
        if model.problem and not estimate.model_spec.unsupported_reason:
            all_warnings.append(ModelWarning(model.problem))
        required_context = _required_context(resolved, estimate, context)
        if (
            advice
            and model.shortfall
            and not (
                estimate.model_spec.unsupported_reason
                or find_excess(estimate, resolved, required_context)
            )
        ):
            fits = partial(_fits_after, underived, hardware, sizer, context, media_tokens)
            suggestions = advise(estimate, resolved, context, required_context, fits)
            model = replace(model, shortfall=f"{model.shortfall}\n{suggestions}")
    else:
        resolved = derive.for_caches(resolved, hardware, budget.bytes, budget.bytes, budget.bytes)
    environment = mlx_environment(resolved, hardware, environ, cache_folder)
    return Plan(
        hardware, profile, resolved, budget, environment, model, tuple(all_warnings), dict(environ)
    )


def resolve_for_machine(
    resolved: ResolvedSettings, hardware: Hardware
) -> tuple[ResolvedSettings, Budget, list[str]]:
    """Derive all that needs no model. Return the settings, the budget and warnings."""
    resolved, budget, budget_warnings = make_budget(resolved, hardware)
    resolved, machine_warnings = derive.for_machine(resolved, hardware, budget)
    return derive.for_batching(resolved), budget, budget_warnings + machine_warnings


def size_models(resolved: ResolvedSettings, hardware: Hardware, sizer: Sizer) -> Sized:
    """Size the model and its draft, in each dtype that the planner may choose."""
    settings = resolved.settings
    dtypes: list[str | None] = [settings.model.dtype]
    if settings.model.dtype == "auto":
        dtypes = [None, "float32"] if may_widen(hardware, settings) else [None]

    def size(key: str, settings: Settings) -> list[ModelSpec]:
        try:
            return sizer(resolved[key].value, dtypes, settings) if resolved[key].value else []
        except SettingsError as error:
            (problem,) = error.problems
            raise derive.refuse(resolved, problem.key or key, problem.message) from None

    # A sizer treats any name other than `model.name` as the draft. One folder may serve as both,
    # so `model.name` is cleared while the draft is sized.
    draft_settings = resolved.derive("model.name", None, "sizing the draft").settings
    model_specs = size("model.name", settings)
    head = model_specs[0].available_head
    is_head = head and head.name  # a head is sized with its model
    return model_specs, [] if is_head else size("model.draft", draft_settings)


def _resolve_for_model(
    resolved: ResolvedSettings,
    hardware: Hardware,
    budget: Budget,
    sized: Sized,
    with_server: bool = True,
) -> tuple[ResolvedSettings, MemoryEstimate, list[str]]:
    """Derive all that depends on the model. Return the settings, the estimate and warnings."""
    model_specs, draft_specs = sized

    def draft_for(model_spec: ModelSpec) -> ModelSpec | None:
        if not draft_specs:
            return None
        is_widened = model_spec.dtype != model_specs[0].dtype
        return draft_specs[
            -1 if is_widened or needs_float32(draft_specs[0], hardware, resolved.settings) else 0
        ]

    def estimate_for(model_spec: ModelSpec) -> MemoryEstimate:
        return MemoryEstimate.of(
            budget.bytes,
            hardware,
            resolved.settings,
            model_spec,
            draft_for(model_spec),
            with_server,
        )

    resolved, model_spec = derive.choose_dtype(resolved, estimate_for, model_specs)
    resolved = pooling.for_model(resolved, model_spec)
    resolved, warnings = derive.for_model(resolved, model_spec, draft_for(model_spec))
    resolved, model_spec, head_warnings = choose_head(resolved, model_spec, estimate_for)
    resolved, model_spec, vision_warnings = choose_vision(resolved, model_spec, estimate_for)
    warnings += head_warnings + vision_warnings
    resolved, disk_warnings = disk_cache.for_model(resolved, model_spec)
    resolved, defaults_warnings = request_defaults.for_model(resolved, model_spec)
    resolved = derive.for_batching(derive.for_budget(resolved, estimate_for(model_spec)))
    return resolved, estimate_for(model_spec), warnings + disk_warnings + defaults_warnings


def _required_context(
    resolved: ResolvedSettings, estimate: MemoryEstimate, context: int | None
) -> int:
    """Return the context that must fit: the longest that the user asked for, or a short one."""
    user_context = estimate.context_limit if resolved.set_by_user("kv.max_context") else 0
    return max(context or 0, user_context) or estimate.short_context


def _shortfall(
    resolved: ResolvedSettings,
    estimate: MemoryEstimate,
    budget: Budget,
    context: int | None,
    media_tokens: int,
) -> str | None:
    required_context = _required_context(resolved, estimate, context)
    media_bytes = _media_bytes(estimate, media_tokens)
    return find_excess(estimate, resolved, required_context) or find_shortfall(
        estimate, resolved, budget, required_context, media_bytes
    )


def _fits_after(
    underived: ResolvedSettings,
    hardware: Hardware,
    sizer: Sizer,
    context: int | None,
    media_tokens: int,
    change: Change,
) -> bool:
    """Return whether the plan fits after `change`.

    A change affects derived settings too, so they are all derived again from `underived`.
    """
    flags = flag_layer({key: value for key, value in change.items() if key != CONTEXT})
    try:
        resolved, budget, _ = resolve_for_machine(underived.with_layer(flags), hardware)
        resolved, estimate, _ = _resolve_for_model(
            resolved, hardware, budget, size_models(resolved, hardware, sizer)
        )
    except SettingsError:
        return False
    return not _shortfall(resolved, estimate, budget, change.get(CONTEXT, context), media_tokens)


def _media_bytes(estimate: MemoryEstimate, media_tokens: int) -> int:
    return sum(line.bytes for line in media_lines(estimate, media_tokens))


def _plan_model(
    resolved: ResolvedSettings,
    estimate: MemoryEstimate,
    budget: Budget,
    context: int | None,
    media_tokens: int,
) -> ModelPlan:
    """Choose the context to show, draw the ledger for it, and find any shortfall."""
    shortfall = _shortfall(resolved, estimate, budget, context, media_tokens)
    if not context and (shortfall or resolved.set_by_user("kv.max_context")):
        context = _required_context(resolved, estimate, None)
    context = context or default_context(estimate, _media_bytes(estimate, media_tokens))
    return ModelPlan(estimate, context, make_ledger(estimate, context, media_tokens), shortfall)
