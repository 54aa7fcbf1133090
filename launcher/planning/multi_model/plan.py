"""Plan for several models: the server's memory, and a share of the rest for each engine."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from launcher.errors import SettingsError
from launcher.memory.image_decoding import default_decode_memory
from launcher.memory.vision_spec import VisionSpec
from launcher.planning.budget import Budget, make_budget
from launcher.planning.disk_cache import unequal_limit_warnings
from launcher.planning.ledger import LISTENER, Line, fixed_lines
from launcher.planning.memory_estimate import (
    LISTENER_BYTES,
    default_grammar_memory,
    default_max_body,
    default_queue_memory,
    longest,
)
from launcher.planning.multi_model import shares
from launcher.planning.multi_model.advice import advise
from launcher.planning.multi_model.needs import Build, ModelNeeds, full_bytes
from launcher.planning.multi_model.shares import Group, Shares
from launcher.planning.plan import ModelEntry, MultiModelPlan, Plan
from launcher.planning.vision import DEFAULT_PIXELS
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.profiles import Requirements
from launcher.settings.sizes import MIB, format_size
from launcher.settings.table_keys import SHORT_KEYS, table_key
from launcher.settings.tables import Table


class _BudgetDivision:
    """The division of one budget between the server and the models.

    `requires` is what the profile demands of the default model.
    """

    def __init__(self, tables: Sequence[Table], build: Build, requires: Requirements) -> None:
        self._build = build
        self.needs = {}
        for table in tables:
            try:
                empty_plan = build(table.resolved, share=0)
            except SettingsError as error:
                raise with_table_keys(table, error) from None
            own_requires = requires if table.default else Requirements()
            self.needs[table.name] = ModelNeeds(table, empty_plan, own_requires)
        self.first = self.needs[tables[0].name]
        self.budget: Budget = make_budget(tables[0].resolved, self.first.empty_plan.hardware)[1]
        self.pinned = [table.name for table in tables if table.pinned]
        self.required = shares.required_groups(list(self.needs), self.pinned)
        self.min_shares = self._sizes(lambda needs: needs.min_bytes)
        self.min_context = max(needs.useful_context for needs in self.needs.values())
        self.vision = _largest_vision(self.needs.values())  # the server decodes its pictures
        self.initial_shareable_bytes = self.shareable_bytes(self.min_context)
        is_required = any(needs.empty_plan.fit.model_spec.vision for needs in self.needs.values())
        if self.vision and not is_required and self.overfull(self.required):
            self.vision = None
            self.initial_shareable_bytes = self.shareable_bytes(self.min_context)

    def _sizes(self, size_of: Callable[[ModelNeeds], int]) -> dict[str, int]:
        """Return a size for each model, within its `max_memory`."""
        return {name: needs.capped(size_of(needs)) for name, needs in self.needs.items()}

    def with_server(self, resolved: ResolvedSettings, context: int) -> ResolvedSettings:
        """Derive the server's unset limits from all the models together."""
        left_bytes = min(
            shares.spare_bytes(self.min_shares, group, self.budget.bytes) for group in self.required
        )
        max_num_seqs = sum(
            needs.empty_plan.settings.batch.parallel for needs in self.needs.values()
        )
        is_pooling = all(needs.empty_plan.fit.model_spec.pooling for needs in self.needs.values())
        if is_pooling and resolved["server.grammar_memory"].value is None:
            resolved = resolved.derive("server.grammar_memory", 0, "no model generates")
        for key, size in (
            ("server.max_body", default_max_body(context)),
            ("server.queue_memory", default_queue_memory(left_bytes, max_num_seqs)),
            ("server.grammar_memory", default_grammar_memory(left_bytes)),
        ):
            if resolved[key].value is None:
                resolved = resolved.derive(key, size, DECLARATIONS[key].option.unset)
        if self.vision and resolved["media.decode_memory"].value is None:
            reason = DECLARATIONS["media.decode_memory"].option.unset
            return resolved.derive("media.decode_memory", default_decode_memory(left_bytes), reason)
        return resolved

    def for_member(self, table: Table, context: int) -> ResolvedSettings:
        """Return a model's settings, with vision off if the server has no room for pictures."""
        resolved = self.with_server(table.resolved, context)
        if not self.vision and _largest_vision([self.needs[table.name]]):
            return resolved.derive("media.vision", False, "no room to decode images in the budget")
        return resolved

    def ledger(self, context: int) -> tuple[Line, ...]:
        """Return the ledger of a server that accepts requests of `context` tokens.

        All of it is host memory, so nothing is charged to the budget of a discrete GPU.
        """
        if not self.first.empty_plan.hardware.shared:
            return ()
        settings = self.with_server(self.first.table.resolved, context).settings
        estimate = self.first.empty_plan.fit
        costs = replace(estimate.costs, model_spec=replace(estimate.model_spec, vision=self.vision))
        estimate = replace(estimate, settings=settings, costs=costs, with_server=True)
        tokenizers_bytes = sum(
            needs.empty_plan.fit.tokenizer_bytes for needs in self.needs.values()
        )
        basis = "estimate, with every model's tokenizer; measured at start-up"
        listener = Line(LISTENER, LISTENER_BYTES + tokenizers_bytes, basis)
        return (listener, *fixed_lines(estimate, context, "server"))

    def shareable_bytes(self, context: int) -> int:
        """Return the memory that the server leaves for the models' shares."""
        return self.budget.bytes - sum(line.bytes for line in self.ledger(context))

    def overfull(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups that do not fit even with their smallest shares."""
        return [
            group
            for group in groups
            if shares.spare_bytes(self.min_shares, group, self.initial_shareable_bytes) < 0
        ]

    def divide(self) -> tuple[Shares, list[Group], int]:
        """Return the shares, the groups that fit together, and the longest context of any model.

        The default model first gets what the profile requires. Each model then grows to its useful
        context, which decides the groups. The shares then grow to the longest context that can be
        served, and last to a full batch. What remains is in no share, and is lent.
        """
        required = self._sizes(lambda needs: needs.required_bytes)
        useful = self._sizes(lambda needs: needs.bytes(needs.useful_context))

        def useful_shares(shareable_bytes: int) -> dict[str, int]:
            required_shares = shares.grow(self.min_shares, self.required, shareable_bytes, required)
            return shares.grow(required_shares, self.required, shareable_bytes, useful)

        floors = useful_shares(self.initial_shareable_bytes)
        groups = shares.fitting_groups(floors, self.pinned, self.initial_shareable_bytes)

        def shares_for(context: int) -> dict[str, int]:
            caps = self._sizes(lambda needs: max(needs.bytes(context), needs.step_bytes))
            shareable_bytes = self.shareable_bytes(context)
            return shares.grow(useful_shares(shareable_bytes), groups, shareable_bytes, caps)

        def is_served(context: int) -> bool:
            """Return whether every group fits, and some model can serve `context` tokens.

            A longer context takes more server memory, which leaves less for the models.
            """
            shareable_bytes = self.shareable_bytes(context)
            sizes = shares_for(context)
            if any(shares.spare_bytes(sizes, group, shareable_bytes) < 0 for group in groups):
                return False
            return any(
                context <= needs.longest_context and needs.bytes(context) <= sizes[name]
                for name, needs in self.needs.items()
            )

        max_context = max(needs.longest_context for needs in self.needs.values())
        min_context = self.min_context
        context = min_context + longest(
            max_context - min_context, lambda extra: is_served(min_context + extra)
        )
        shareable_bytes = self.shareable_bytes(context)

        def most_bytes(needs: ModelNeeds) -> int:
            ample_plan = self._build(
                needs.table.resolved, share=needs.capped(max(shareable_bytes, 0))
            )
            return full_bytes(ample_plan, context)

        sizes = shares.grow(shares_for(context), groups, shareable_bytes, self._sizes(most_bytes))
        return sizes, groups, context

    def max_loan_bytes(self, table: Table, sizes: Shares, context: int) -> int:
        """Return the most that a model's prompt cache borrows, when only pinned models are loaded.

        A cache that is off, or whose limit the user set, borrows nothing.
        """
        needs = self.needs[table.name]
        resolved = needs.empty_plan.merged
        if not resolved["prompt_cache.enabled"].value or resolved.set_by_user("prompt_cache.limit"):
            return 0
        others_bytes = sum(sizes[name] for name in self.pinned if name != table.name)
        most_bytes = needs.capped(self.shareable_bytes(context) - others_bytes)
        return max(most_bytes - sizes[table.name], 0)


def _largest_vision(models: Iterable[ModelNeeds]) -> VisionSpec | None:
    """Return the tower that may take the largest pictures, or None if no model may load one."""
    towers = []
    for needs in models:
        media = needs.table.resolved.settings.media
        if media.vision and (vision := needs.empty_plan.fit.model_spec.available_vision):
            max_pixels = min(media.max_pixels or DEFAULT_PIXELS, vision.layout.max_pixels)
            towers.append(replace(vision, max_pixels=max_pixels))
    return max(towers, key=lambda vision: vision.max_pixels, default=None)


def build_multi_model_plan(
    tables: Sequence[Table],
    build: Build,
    requires: Requirements,
    context: int | None = None,
    media_tokens: int = 0,
    advice: bool = True,
) -> Plan:
    """Return the default model's plan, with all the models' plans in its `multi_model`.

    `context` and `media_tokens` are questions about the default model, and change no share.
    """
    division = _BudgetDivision(tables, build, requires)
    sizes, groups, max_context = division.divide()
    overfull = division.overfull(division.required)
    members = []
    for table in tables:
        is_crowded = any(table.name in group for group in overfull)
        share = (division.min_shares if is_crowded else sizes)[table.name]
        questions = {"context": context, "media_tokens": media_tokens} if table.default else {}
        build_member = partial(
            _build_within_context, max_context, build=partial(build, share=share, **questions)
        )
        plan = _build_as_required(
            division.needs[table.name].requires,
            division.for_member(table, max_context),
            build_member,
        )
        if plan.model and (shortfall := _shortfall(division, table)):
            plan = replace(plan, model=replace(plan.model, shortfall=shortfall))
        max_loan_bytes = division.max_loan_bytes(table, sizes, max_context)
        members.append(replace(make_entry(table, plan), max_loan_bytes=max_loan_bytes))
    shortfalls = dict.fromkeys(entry.plan.model.shortfall for entry in members if entry.plan.model)
    suggestions = [_advise(division, tables, build)] if overfull and advice else []
    multi_model = MultiModelPlan(
        tuple(members),
        division.ledger(max_context),
        division.shareable_bytes(max_context),
        tuple(groups),
        "\n".join(filter(None, [*shortfalls, *suggestions])) or None,
    )
    default = multi_model.default.plan
    return replace(
        default, budget=division.budget, warnings=_warnings(members), multi_model=multi_model
    )


def _build_as_required(
    requires: Requirements, resolved: ResolvedSettings, build: Callable[[ResolvedSettings], Plan]
) -> Plan:
    """Build a model's plan, without a tower or a head that takes what the profile requires.

    Shares are computed without those parts, unless the user asked for them.
    """
    plan = build(resolved)
    if not (requires.context or requires.concurrency):
        return plan
    context = requires.context or plan.fit.short_context
    candidate = plan
    model_spec = plan.fit.model_spec
    for key, part in (("media.vision", model_spec.vision), ("model.mtp", model_spec.draft_head)):
        is_met = candidate.fit.holds(context, requires.concurrency or 1)
        if part and not (is_met or resolved.set_by_user(key)):
            resolved = resolved.derive(key, False, "no room beside what the profile requires")
            candidate = build(resolved)
    return candidate if candidate.fit.holds(context, requires.concurrency or 1) else plan


def _build_within_context(
    context: int, resolved: ResolvedSettings, build: Callable[[ResolvedSettings], Plan]
) -> Plan:
    """Build a model's plan, capped at the longest request that the server has memory to parse."""
    plan = build(resolved)
    if plan.fit.longest_context() <= context:
        return plan
    return build(resolved.derive("kv.max_context", context, "the longest that the budget allows"))


def make_entry(table: Table, plan: Plan) -> ModelEntry:
    return ModelEntry(table.name, table.default, table.pinned, table.aliases, plan)


def with_table_keys(table: Table, error: SettingsError) -> SettingsError:
    """Return `error` with each key spelled as in the model's table of the config file."""
    keys = {key: table_key(table.name, key) for key in table.layer}
    keys |= {key: table_key(table.name, short) for short, key in SHORT_KEYS.items()}
    return SettingsError(
        *(replace(problem, key=keys.get(problem.key, problem.key)) for problem in error.problems)
    )


def _warnings(members: Sequence[ModelEntry]) -> tuple[str, ...]:
    """List once the warnings that all models have, and prefix the others with the model's name."""
    common = [
        warning
        for warning in members[0].plan.warnings
        if all(warning in entry.plan.warnings for entry in members)
    ]
    specific = [
        type(warning)(f"{entry.name}: {warning}")  # a ModelWarning stays one
        for entry in members
        for warning in entry.plan.warnings
        if warning not in common
    ]
    disk_warnings = unequal_limit_warnings({entry.name: entry.plan.merged for entry in members})
    return (*common, *specific, *disk_warnings)


def _shortfall(division: _BudgetDivision, table: Table) -> str | None:
    """Return an error if the model exceeds `max_memory`, or does not fit beside pinned models."""
    budget = division.budget
    min_bytes = division.needs[table.name].min_bytes
    if table.max_memory is not None and table.max_memory < min_bytes:
        return (
            f"{table.name} needs {format_size(min_bytes)}, which is more than "
            f"{table_key(table.name, 'max_memory')} = {format_size(table.max_memory)}. "
            f'Raise that to "{math.ceil(min_bytes / MIB)}MiB" or more.'
        )
    group = tuple(name for name in division.needs if name in (*division.pinned, table.name))
    if not division.overfull([group]):
        return None
    terms = {name: division.min_shares[name] for name in group}
    terms["the server"] = budget.bytes - division.initial_shareable_bytes
    names = [f"{name} (pinned)" if name in division.pinned else name for name in group]
    verb = "do not fit together" if len(group) > 1 else "does not fit"
    subject = f"{' and '.join(names)} {verb}"
    parts = " + ".join(f"{format_size(size)} for {name}" for name, size in terms.items() if size)
    total = sum(terms.values())
    return (
        f"{subject}: {parts} = {format_size(total)}, which is "
        f"{format_size(total - budget.bytes)} more than the budget of {budget}."
    )


def _advise(division: _BudgetDivision, tables: Sequence[Table], build: Build) -> str:
    def fits(changed: Sequence[Table]) -> bool:
        try:
            changed_division = _BudgetDivision(changed, build, Requirements())
        except SettingsError:
            return False
        return not changed_division.overfull(changed_division.required)

    estimate = replace(division.first.empty_plan.fit, budget_bytes=division.budget.bytes)
    return advise(tables, estimate, fits)
