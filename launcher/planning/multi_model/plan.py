"""The plan for several models: the server's own memory, and a share of the rest for each engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from launcher.errors import SettingsError
from launcher.planning.budget import Budget, make_budget
from launcher.planning.disk_cache import unequal_limits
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
from launcher.planning.multi_model.shares import Group, Shares
from launcher.planning.plan import ModelEntry, MultiModelPlan, Plan
from launcher.planning.shortfall import missing_bytes
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.sizes import format_size
from launcher.settings.table_keys import table_key
from launcher.settings.tables import Table

USEFUL_CONTEXT = 8192  # models take turns rather than stay loaded together with less than this

Build = Callable[..., Plan]  # `build_plan`, with all but the settings and the share given


@dataclass(frozen=True)
class _Needs:
    """What one model's engine takes, from its plan for a share of nothing."""

    table: Table
    bare: Plan

    @cached_property
    def longest_context(self) -> int:
        fit = self.bare.fit
        return longest(fit.context_limit, fit.within_kv_budget)

    @property
    def promised(self) -> int | None:
        return self.table.merged.settings.kv.max_context

    @property
    def useful_context(self) -> int:
        return self.promised or min(USEFUL_CONTEXT, self.longest_context)

    @property
    def least_bytes(self) -> int:
        fit = self.bare.fit
        return missing_bytes(fit, self.bare.merged, self.promised or fit.short_context)

    def bytes(self, context: int) -> int:
        fit, context = self.bare.fit, min(context, self.longest_context)
        needed = max(missing_bytes(fit, self.bare.merged, context), self.least_bytes)
        if self.promised or not fit.settings.prompt_cache.enabled:
            return needed
        return max(needed, fit.costs.chat_bytes(context, fit.min_chunk) - fit.room_bytes(context))


class _Division:
    def __init__(self, tables: Sequence[Table], build: Build) -> None:
        self.needs = {}
        for table in tables:
            try:
                self.needs[table.name] = _Needs(table, build(table.merged, share=0))
            except SettingsError as error:
                raise blaming(table, error) from None
        self.first = self.needs[tables[0].name]
        self.budget: Budget = make_budget(tables[0].merged, self.first.bare.hardware)[1]
        self.pinned = [table.name for table in tables if table.pinned]
        self.required = shares.required_groups(list(self.needs), self.pinned)
        self.least = {name: each.least_bytes for name, each in self.needs.items()}
        self.least_context = max(each.useful_context for each in self.needs.values())
        self.room = self.room_bytes(self.least_context)

    def with_server(self, merged: ResolvedSettings, context: int) -> ResolvedSettings:
        """The server's settings that are left open follow from all the models."""
        left = min(shares.spare_bytes(self.least, g, self.budget.bytes) for g in self.required)
        rows = sum(each.bare.settings.batch.parallel for each in self.needs.values())
        for key, size in (
            ("server.max_body", default_max_body(context)),
            ("server.queue_memory", default_queue_memory(left, rows)),
            ("server.grammar_memory", default_grammar_memory(left)),
        ):
            if merged[key].value is None:
                merged = merged.derive(key, size, DECLARATIONS[key].option.unset)
        return merged

    def ledger(self, context: int) -> tuple[Line, ...]:
        """Of a server that takes requests of this length. A discrete GPU is charged none of it."""
        if not self.first.bare.hardware.shared:
            return ()
        settings = self.with_server(self.first.table.merged, context).settings
        fit = replace(self.first.bare.fit, settings=settings, with_server=True)
        tokenizers = sum(each.bare.fit.tokenizer_bytes for each in self.needs.values())
        basis = "estimate, with every model's tokenizer; measured at start-up"
        listener = Line(LISTENER, LISTENER_BYTES + tokenizers, basis)
        return (listener, *fixed_lines(fit, context, "server"))

    def room_bytes(self, context: int) -> int:
        return self.budget.bytes - sum(line.bytes for line in self.ledger(context))

    def overfull(self, groups: Sequence[Group]) -> list[Group]:
        return [group for group in groups if shares.spare_bytes(self.least, group, self.room) < 0]

    def divide(self) -> tuple[Shares, list[Group], int]:
        """The shares, the sets that fit together, and the longest context of any model."""
        useful = {name: each.bytes(each.useful_context) for name, each in self.needs.items()}
        floors = shares.grow(self.least, self.required, self.room, useful)
        groups = shares.fitting_groups(floors, self.pinned, self.room)

        def for_context(context: int) -> dict[str, int]:
            caps = {name: each.bytes(context) for name, each in self.needs.items()}
            room = self.room_bytes(context)
            return shares.grow(
                shares.grow(self.least, self.required, room, useful), groups, room, caps
            )

        def is_served(context: int) -> bool:
            """A longer context takes more of the server, which leaves less for the models."""
            room, sizes = self.room_bytes(context), for_context(context)
            return all(shares.spare_bytes(sizes, group, room) >= 0 for group in groups) and any(
                context <= each.longest_context and each.bytes(context) <= sizes[name]
                for name, each in self.needs.items()
            )

        most = max(each.longest_context for each in self.needs.values())
        least = self.least_context
        context = least + longest(most - least, lambda more: is_served(least + more))
        return shares.grow(for_context(context), groups, self.room_bytes(context)), groups, context


def build_multi_model_plan(
    tables: Sequence[Table], build: Build, context: int | None, media_tokens: int, advice: bool
) -> Plan:
    """The default model's plan, which has the others in its `lineup`.

    `context` and `media_tokens` are questions about the default model, and change no share.
    """
    division = _Division(tables, build)
    sizes, groups, most = division.divide()
    overfull = division.overfull(division.required)
    members = []
    for table in tables:
        is_crowded = any(table.name in group for group in overfull)
        share = (division.least if is_crowded else sizes)[table.name]
        asked = {"context": context, "media_tokens": media_tokens} if table.default else {}
        plan = _within(
            most, division.with_server(table.merged, most), partial(build, share=share, **asked)
        )
        if plan.model and (shortfall := _shortfall(division, table)):
            plan = replace(plan, model=replace(plan.model, shortfall=shortfall))
        members.append(member_of(table, plan))
    faults = dict.fromkeys(m.plan.model.shortfall for m in members if m.plan.model)
    ways = [_advise(division, tables, build)] if overfull and advice else []
    lineup = MultiModelPlan(
        tuple(members),
        division.ledger(most),
        division.room_bytes(most),
        tuple(groups),
        "\n".join(filter(None, [*faults, *ways])) or None,
    )
    default = lineup.default.plan
    return replace(default, budget=division.budget, warnings=_warnings(members), lineup=lineup)


def _within(
    context: int, merged: ResolvedSettings, build: Callable[[ResolvedSettings], Plan]
) -> Plan:
    """No model may take a longer request than the server has memory to read."""
    plan = build(merged)
    if plan.fit.longest_context() <= context:
        return plan
    return build(merged.derive("kv.max_context", context, "the longest that the budget allows"))


def member_of(table: Table, plan: Plan) -> ModelEntry:
    return ModelEntry(table.name, table.default, table.pinned, table.idle_timeout, plan)


def blaming(table: Table, error: SettingsError) -> SettingsError:
    """Cite a setting by the key that it has in the file."""
    keys = {key: table_key(table.name, key) for key in table.own}
    keys["model.name"] = table_key(table.name, "name")
    return SettingsError(*(replace(p, key=keys.get(p.key, p.key)) for p in error.problems))


def _warnings(members: Sequence[ModelEntry]) -> tuple[str, ...]:
    common = [w for w in members[0].plan.warnings if all(w in m.plan.warnings for m in members)]
    own = [f"{m.name}: {w}" for m in members for w in m.plan.warnings if w not in common]
    return (*common, *own, *unequal_limits({m.name: m.plan.merged for m in members}))


def _shortfall(division: _Division, table: Table) -> str | None:
    """The pinned models must fit by themselves, and any other beside them."""
    budget = division.budget
    group = tuple(name for name in division.needs if name in (*division.pinned, table.name))
    if not division.overfull([group]):
        return None
    terms = {name: division.least[name] for name in group}
    terms["the server"] = budget.bytes - division.room
    names = [f"{name} (pinned)" if name in division.pinned else name for name in group]
    subject = (
        f"{' and '.join(names)} do not fit together" if group[1:] else f"{names[0]} does not fit"
    )
    parts = " + ".join(f"{format_size(size)} for {name}" for name, size in terms.items() if size)
    total = sum(terms.values())
    return (
        f"{subject}: {parts} = {format_size(total)}, which is "
        f"{format_size(total - budget.bytes)} more than the budget of {budget}."
    )


def _advise(division: _Division, tables: Sequence[Table], build: Build) -> str:
    def fits(changed: Sequence[Table]) -> bool:
        try:
            other = _Division(changed, build)
        except SettingsError:
            return False
        return not other.overfull(other.required)

    whole = replace(division.first.bare.fit, budget_bytes=division.budget.bytes)
    return advise(tables, whole, fits)
