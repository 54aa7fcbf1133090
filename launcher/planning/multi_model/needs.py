"""The memory that one model's engine needs for a context, and the most that it can use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from launcher.memory.grammars import Grammar, matcher_bytes
from launcher.planning.derive import user_cache_bytes
from launcher.planning.ledger import fixed_bytes
from launcher.planning.memory_estimate import MemoryEstimate, longest
from launcher.planning.plan import Plan
from launcher.planning.shortfall import missing_bytes
from launcher.settings.profiles import Requirements
from launcher.settings.tables import Table

USEFUL_CONTEXT = 8192  # models are swapped in and out if sharing would give them less context
# A full share has this much more, for the buffer cache and for what start-up measures above the
# estimates.
_HEADROOM_DIVISOR = 8

Build = Callable[..., Plan]  # `build_plan`, with the machine's arguments already bound


@dataclass(frozen=True)
class ModelNeeds:
    """One model's needs, found from what its plan lacks at a share of 0."""

    table: Table
    empty_plan: Plan
    requires: Requirements

    @cached_property
    def longest_context(self) -> int:
        """The longest context that the settings and the model allow, whatever the share."""
        estimate = self.empty_plan.fit
        return longest(estimate.context_limit, estimate.within_kv_budget)

    @property
    def user_context(self) -> int | None:
        return self.table.resolved.settings.kv.max_context

    @property
    def useful_context(self) -> int:
        """The context that the model should get before another model is loaded beside it."""
        context = max(USEFUL_CONTEXT, self.requires.context or 0)
        return self.user_context or min(context, self.longest_context)

    @property
    def min_bytes(self) -> int:
        """The smallest share in which the model runs at all."""
        estimate = self.empty_plan.fit
        return missing_bytes(
            estimate, self.empty_plan.merged, self.user_context or estimate.short_context
        )

    @property
    def required_bytes(self) -> int:
        """The smallest share that meets the profile's [requires]."""
        if not (self.requires.context or self.requires.concurrency):
            return self.min_bytes
        estimate = self.empty_plan.fit
        context = min(self.requires.context or estimate.short_context, self.longest_context)
        batch_bytes = -estimate.spare_bytes(context, requests=self.requires.concurrency or 1)
        return max(self.bytes(context), batch_bytes)

    def bytes(self, context: int) -> int:
        """Return the share that serves `context` tokens, with room for a long chat's snapshot."""
        estimate = self.empty_plan.fit
        context = min(context, self.longest_context)
        needed_bytes = max(missing_bytes(estimate, self.empty_plan.merged, context), self.min_bytes)
        if self.user_context or not estimate.settings.prompt_cache.enabled:
            return needed_bytes
        chat_bytes = estimate.costs.chat_bytes(context, estimate.min_chunk)
        return max(needed_bytes, chat_bytes - estimate.available_bytes(context))

    @cached_property
    def step_bytes(self) -> int:
        """The share in which a pooling model runs full steps, for its speed. 0 for others."""
        estimate = self.empty_plan.fit
        if not estimate.model_spec.pooling:
            return 0
        context = self.longest_context
        return _prefill_bytes(estimate, context) - estimate.available_bytes(context)

    def capped(self, size_bytes: int) -> int:
        """Return `size_bytes`, or the table's `max_memory` if that is less."""
        max_memory = self.table.max_memory
        return size_bytes if max_memory is None else min(size_bytes, max_memory)


def full_bytes(plan: Plan, max_context: int) -> int:
    """Return the most that a model can use: a full batch of its longest requests, with headroom.

    `plan` should have all the memory that the model could get, so that it has the dtype and the
    prefill step that the model would choose.
    """
    estimate = plan.fit
    settings = plan.settings
    model_spec = estimate.model_spec
    context = min(estimate.context_limit, max_context)
    step = settings.batch.prefill_step
    num_seqs = settings.batch.parallel
    caches_bytes = num_seqs * model_spec.cache_bytes(context, step)
    batch_bytes = estimate.costs.request_bytes(context, step, num_seqs)
    if settings.kv.budget is not None:
        batch_bytes -= max(caches_bytes - settings.kv.budget, 0)
    if settings.prompt_cache.enabled:
        batch_bytes += num_seqs * model_spec.snapshot_bytes
    if estimate.draft:
        batch_bytes += num_seqs * estimate.draft.model_spec.cache_bytes(context, step)
    if estimate.grammar_bytes:
        batch_bytes += num_seqs * matcher_bytes(Grammar(""), 0)
    used_bytes = fixed_bytes(estimate, context) + user_cache_bytes(plan.merged)
    used_bytes += max(batch_bytes, _prefill_bytes(estimate, context), model_spec.load_bytes)
    return used_bytes + used_bytes // _HEADROOM_DIVISOR + plan.hardware.backend.slack_bytes


def _prefill_bytes(estimate: MemoryEstimate, context: int) -> int:
    """Return twice a prefill step's memory. With less, the planner would halve the step."""
    step = estimate.settings.batch.prefill_step
    return 2 * estimate.costs.request_bytes(min(step, context), step)
