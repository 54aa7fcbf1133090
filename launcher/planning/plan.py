"""The Plan: everything that will run, decided once and then frozen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from launcher.errors import DoesNotFit, LaunchError, SettingsError
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec
from launcher.planning import derive, disk_cache
from launcher.planning.advice import CONTEXT, Change, advise
from launcher.planning.budget import Budget, make_budget
from launcher.planning.cluster import rules
from launcher.planning.environment import misread_variables, mlx_environment
from launcher.planning.ledger import Line
from launcher.planning.ledger_builder import default_context, make_ledger, media_lines
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.planning.shortfall import (
    crowding_warnings,
    find_excess,
    find_shortfall,
    find_shortfall_now,
)
from launcher.settings.layers import Origin, flag_layer, unknown_variables
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import Settings

# Given a model's name and dtypes (None is the checkpoint's own), the shape in each of them.
Sizer = Callable[[str, Sequence[str | None], Settings], list[ModelSpec]]
Sized = tuple[list[ModelSpec], list[ModelSpec]]  # the model's shapes, and the draft model's


@dataclass(frozen=True)
class ModelPlan:
    fit: MemoryEstimate
    context: int  # the length that the ledger is drawn for
    ledger: tuple[Line, ...]
    shortfall: str | None

    @property
    def problem(self) -> str | None:
        """Why it cannot be served, even if it fits."""
        fit = self.fit
        if fit.model_spec.unsupported_reason:
            return f"{fit.model_spec.unsupported_reason} Choose another model, or a newer mlx-lm."
        if fit.model_spec.lacks_tokenizer and not fit.settings.cluster.rank:
            return (
                f"{fit.model_spec.name} has no tokenizer.json. Copy the tokenizer's files from the "
                "model's release."
            )
        for shape in (costs.model_spec for costs in (fit.costs, fit.draft) if costs):
            if shape.unreadable:
                return (
                    f"{shape.name} keeps its weights in {shape.unreadable}, and mlx-lm reads only "
                    "model*.safetensors. Name a release that has those; mlx-community on the hub "
                    "has most."
                )
            if _needs_float32(shape, fit.hardware) and shape.dtype != "float32":
                whose = (
                    "Unquantized" if shape is fit.model_spec else "The draft model's unquantized"
                )
                return f"{whose} experts run only in float32 here. Use --dtype float32."
        return None


@dataclass(frozen=True)
class ModelEntry:
    """One of several models."""

    name: str  # what clients send
    default: bool
    pinned: bool
    idle_timeout: float | None
    plan: "Plan"  # its engine's, whose budget is its share
    fault: str | None = None  # why it is left out; its plan then has no model


@dataclass(frozen=True)
class MultiModelPlan:
    members: tuple[ModelEntry, ...]
    ledger: tuple[Line, ...]  # what the server takes for itself
    room_bytes: int  # the rest of the budget, which bounds the shares of the loaded models
    together: tuple[tuple[str, ...], ...]  # the largest sets that can be loaded at once
    shortfall: str | None
    left_out: tuple[ModelEntry, ...] = ()  # a server starts without them, and fails their requests

    @property
    def default(self) -> ModelEntry:
        """The one that the plan describes, which is the first if the default is left out."""
        return next((member for member in self.members if member.default), self.members[0])


@dataclass(frozen=True)
class NodePlan:
    rank: int
    profile: str  # the one that declares its hardware
    plan: "Plan"  # for its part of the model

    @property
    def part(self) -> str:
        shape, count = self.plan.fit.model_spec, len(self.plan.settings.cluster.nodes)
        if not shape.segments:
            return f"1/{count} of each layer"
        return f"layers {shape.layers[0]}-{shape.layers[-1]}"


@dataclass(frozen=True)
class ClusterPlan:
    nodes: tuple[NodePlan, ...]
    terms: Mapping[str, str]  # what every rank must have planned alike
    model_spec: ModelSpec | None = None  # of the whole model
    limiting: int | None = None  # the rank that limits the context, if one does
    max_context: int = 0
    max_context_parallel: int = 0


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    profile: str
    merged: ResolvedSettings = field(repr=False)
    budget: Budget
    environment: Mapping[str, Origin]
    model: ModelPlan | None  # None until a model is sized
    warnings: tuple[str, ...]
    inherited: Mapping[str, str] = field(repr=False)  # the environment when the plan was made
    lineup: MultiModelPlan | None = (
        None  # with [models]; the fields above then describe the default one
    )
    cluster: ClusterPlan | None = (
        None  # with cluster.nodes; the fields above then describe this rank
    )

    @property
    def settings(self) -> Settings:
        return self.merged.settings

    @property
    def fit(self) -> MemoryEstimate:
        if self.model is None:
            raise LaunchError(self.hardware.mlx_problem or "This plan has no model. Name one.")
        return self.model.fit

    @property
    def engine_environ(self) -> dict[str, str]:
        inherited = {k: v for k, v in self.inherited.items() if not k.startswith("MLX_")}
        return inherited | {name: origin.value for name, origin in self.environment.items()}

    def check_fits(self) -> None:
        if (whole := self.lineup or self.model) and whole.shortfall:
            raise DoesNotFit(whole.shortfall)

    def check_runs(self) -> None:
        """Raise unless this plan can start on this machine at this moment."""
        if self.cluster:
            rules.check_start(self.merged)
        members = self.lineup.members if self.lineup else ()
        for plan in [member.plan for member in members] or [self]:
            plan.check_servable()
        self.check_fits()
        for plan in [member.plan for member in members if member.pinned] if members else [self]:
            if shortfall := find_shortfall_now(plan.fit):
                raise DoesNotFit(shortfall)

    def check_servable(self) -> None:
        if self.hardware.simulated:
            raise LaunchError("A simulated plan cannot run. Make it without `simulate`.")
        if self.model and self.model.problem:
            raise LaunchError(self.model.problem)


def build_plan(
    hardware: Hardware,
    profile: str,
    merged: ResolvedSettings,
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
    """With `share`, it is the plan of one engine among several, which gets so much.

    With `sized`, it is the plan of one node, for that part of the model.
    """
    given = merged = disk_cache.with_folder(merged, cache_folder)
    merged, budget, of_machine = fit_machine(merged, hardware)
    if share is not None:
        budget = budget.share(share)
        if merged["memory.wired_limit"].value and not merged.set_by_user("memory.wired_limit"):
            merged = merged.derive("memory.wired_limit", share, "the model's share")
    notes = [*hardware.warnings, *warnings, *of_machine]
    notes += (
        derive.doubtful_values(merged) + unknown_variables(environ) + misread_variables(environ)
    )
    model = None
    if sizer:
        sized = sized or size_models(merged, hardware, sizer)
        merged, fit, of_model = _fit_model(merged, hardware, budget, sized, share is None)
        notes += of_model + crowding_warnings(fit)
        model = _draw_ledger(merged, fit, budget, context, media_tokens)
        notes += [model.problem] if model.problem and not fit.model_spec.unsupported_reason else []
        required = _required_context(merged, fit, context)
        if (
            advice
            and model.shortfall
            and not (fit.model_spec.unsupported_reason or find_excess(fit, merged, required))
        ):
            fits = partial(_fits_after, given, hardware, sizer, context, media_tokens)
            ways = advise(fit, merged, context, required, fits)
            model = replace(model, shortfall=f"{model.shortfall}\n{ways}")
    else:
        merged = derive.for_caches(merged, hardware, budget.bytes, budget.bytes, budget.bytes)
    environment = mlx_environment(merged, hardware, environ, cache_folder)
    return Plan(hardware, profile, merged, budget, environment, model, tuple(notes), dict(environ))


def fit_machine(
    merged: ResolvedSettings, hardware: Hardware
) -> tuple[ResolvedSettings, Budget, list[str]]:
    merged, budget, of_budget = make_budget(merged, hardware)
    merged, of_machine = derive.for_machine(merged, hardware, budget)
    return derive.for_batching(merged), budget, of_budget + of_machine


def size_models(merged: ResolvedSettings, hardware: Hardware, sizer: Sizer) -> Sized:
    settings = merged.settings
    dtypes: list[str | None] = [settings.model.dtype]
    if settings.model.dtype == "auto":
        may_widen = settings.fast.openblas or hardware.backend.needs_float32_experts
        dtypes = [None, "float32"] if may_widen else [None]

    def size(key: str, settings: Settings) -> list[ModelSpec]:
        try:
            return sizer(merged[key].value, dtypes, settings) if merged[key].value else []
        except SettingsError as error:
            (problem,) = error.problems
            raise derive.refuse(merged, problem.key or key, problem.message) from None

    # A sizer knows the draft by its not being `model.name`, and one folder may be both.
    unnamed = merged.derive("model.name", None, "sizing the draft").settings
    return size("model.name", settings), size("model.draft", unnamed)


def _fit_model(
    merged: ResolvedSettings,
    hardware: Hardware,
    budget: Budget,
    sized: Sized,
    with_server: bool = True,
) -> tuple[ResolvedSettings, MemoryEstimate, list[str]]:
    shapes, drafts = sized

    def draft_of(shape: ModelSpec) -> ModelSpec | None:
        if not drafts:
            return None
        return drafts[-1 if _needs_float32(drafts[0], hardware) else shapes.index(shape)]

    def fit_of(shape: ModelSpec) -> MemoryEstimate:
        return MemoryEstimate.of(
            budget.bytes, hardware, merged.settings, shape, draft_of(shape), with_server
        )

    merged, shape = derive.choose_dtype(merged, fit_of, shapes)
    merged, warnings = derive.for_model(merged, shape, draft_of(shape))
    merged, of_disk = disk_cache.for_model(merged, shape)
    merged = derive.for_batching(derive.for_budget(merged, fit_of(shape)))
    return merged, fit_of(shape), warnings + of_disk


def _needs_float32(shape: ModelSpec, hardware: Hardware) -> bool:
    return shape.float_experts and hardware.backend.needs_float32_experts


def _required_context(merged: ResolvedSettings, fit: MemoryEstimate, context: int | None) -> int:
    promised = fit.context_limit if merged.set_by_user("kv.max_context") else 0
    return max(context or 0, promised) or fit.short_context


def _shortfall(
    merged: ResolvedSettings,
    fit: MemoryEstimate,
    budget: Budget,
    context: int | None,
    media_tokens: int,
) -> str | None:
    required, media = _required_context(merged, fit, context), _media_bytes(fit, media_tokens)
    return find_excess(fit, merged, required) or find_shortfall(
        fit, merged, budget, required, media
    )


def _fits_after(
    given: ResolvedSettings,
    hardware: Hardware,
    sizer: Sizer,
    context: int | None,
    media_tokens: int,
    change: Change,
) -> bool:
    """A change moves derived settings too, so the plan is made again from the user's layers."""
    flags = flag_layer({key: value for key, value in change.items() if key != CONTEXT})
    try:
        merged, budget, _ = fit_machine(given.under(flags), hardware)
        merged, fit, _ = _fit_model(merged, hardware, budget, size_models(merged, hardware, sizer))
    except SettingsError:
        return False
    return not _shortfall(merged, fit, budget, change.get(CONTEXT, context), media_tokens)


def _media_bytes(fit: MemoryEstimate, media_tokens: int) -> int:
    return sum(line.bytes for line in media_lines(fit, media_tokens))


def _draw_ledger(
    merged: ResolvedSettings,
    fit: MemoryEstimate,
    budget: Budget,
    context: int | None,
    media_tokens: int,
) -> ModelPlan:
    shortfall = _shortfall(merged, fit, budget, context, media_tokens)
    if not context and (shortfall or merged.set_by_user("kv.max_context")):
        context = _required_context(merged, fit, None)
    held = _media_bytes(fit, media_tokens) + derive.held_caches(merged).get("prompt_cache.limit", 0)
    context = context or default_context(fit, held)
    return ModelPlan(fit, context, make_ledger(fit, context, media_tokens), shortfall)
