"""Speculation: which rows have guesses checked in a step, and taking back the wrong ones.

Pages take a guess back by being overwritten. A slot cannot, so it is copied first. After a wrong
guess the sequence returns to the copy, and reads the accepted tokens again.
"""

from collections import deque
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import NamedTuple

from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, ModelRunnerOutput
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.memory_accountant import Chunks, MemoryAccountant
from launcher.engine.scheduling.ngram_proposer import propose_ngram
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.costs import Costs
from launcher.memory.model_spec import RECURRENT_STATE

# All in the time of one plain step.
_FIRST_CREDIT, _MOST_CREDIT = 4.0, 16.0
_ALLOWANCE = 0.01  # earned by each plain step: the most that is lost where guesses always fail


class SpecThrottle:
    def __init__(self) -> None:
        self._credit = _FIRST_CREDIT
        self._plain_seconds: deque[float] = deque(maxlen=5)

    @property
    def allows(self) -> bool:
        return self._credit > 0 and len(self._plain_seconds) >= 2

    def rows_changed(self) -> None:
        self._plain_seconds.clear()

    def note_plain(self, seconds: float) -> None:
        self._plain_seconds.append(seconds)
        self._earn(_ALLOWANCE)

    def note_speculative(self, seconds: float, tokens_per_row: float) -> None:
        if self._plain_seconds and (plain := median_low(self._plain_seconds)):
            self._earn(tokens_per_row - seconds / plain)

    def _earn(self, steps: float) -> None:
        """A debt is bounded too, or one stall would end speculation for good."""
        self._credit = min(max(self._credit + steps, -_FIRST_CREDIT), _MOST_CREDIT)


class Draft(NamedTuple):
    num_draft_tokens: int = 0
    draft_token_ids: Tokens[int] = ()  # empty if the draft model is to guess


NO_DRAFT = Draft()


@dataclass
class SpecPlan:
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    drafted: list[Sequence] = field(default_factory=list)  # whose state the draft model keeps
    draft_bytes: int = 0  # for that state, and for the draft model's passes

    @property
    def num_scheduled_tokens(self) -> Chunks:
        return {each: 1 + guess.num_draft_tokens for each, guess in self.drafts.items()}


@dataclass
class _Backup:
    slot: tuple[int, ...]
    start: int  # the tokens that it holds
    end: int = 0  # those that the sequence's own slot holds after the step


class SpecScheduler:
    def __init__(
        self,
        limits: SchedulerConfig,
        draft: Costs | None,
        blocks: BlockManager,
        reservations: MemoryAccountant,
    ) -> None:
        self._limits, self._draft = limits, draft
        self._blocks, self._reservations = blocks, reservations
        self._payoff = SpecThrottle()
        self._rows: list[int] = []
        self._backups: dict[Sequence, _Backup] = {}
        self._drafting = False  # the draft model has room
        self._speculating = False  # the step in flight has guesses, or makes up for wrong ones

    def would_speculate(self, running: list[Sequence]) -> bool:
        return bool(self._guesses(running))

    def plan(self, running: list[Sequence], chunks: Chunks, may_guess: bool) -> SpecPlan:
        if (rows := [each.key for each in running]) != self._rows:
            self._rows = rows
            self._payoff.rows_changed()
        plan = SpecPlan()
        if self._draft and 2 * len(running) <= MAX_CHECKED_TOKENS:
            plan.drafted = [each for each in running if _may_speculate(each)]
            plan.draft_bytes = self._draft_bytes(self._draft, plan.drafted)
            if not self._reservations.has_room(running, chunks, plan.draft_bytes):
                plan = SpecPlan()
        self._drafting = bool(plan.drafted)
        guesses = self._guesses(running) if may_guess and not chunks else {}
        if guesses:
            slots = [slot for each in guesses for slot in each.block_table.get(RECURRENT_STATE, ())]
            larger = replace(plan, drafts=guesses)
            more = plan.draft_bytes + self._blocks.bytes_of(slots)
            if self._reservations.has_room(running, larger.num_scheduled_tokens, more):
                plan, self._speculating = larger, True
        for each in plan.drafts:
            if RECURRENT_STATE in each.block_table:
                slot = self._blocks.copy_slot(each.block_table)[RECURRENT_STATE]
                self._backups[each] = _Backup(slot, each.num_computed_tokens)
        return plan

    def update_from_output(self, results: ModelRunnerOutput, seconds: float) -> None:
        rows = {
            work.sampling_state.key: work for work in results.scheduled_seqs if work.sampling_state
        }
        for each, backup in self._backups.items():
            backup.end = backup.start + rows[each.key].length
        if self._speculating and rows and not results.draft_prefilled:
            tokens = sum(len(own) for own in results.sampled.values() if isinstance(own, list))
            self._payoff.note_speculative(seconds, tokens / len(rows))
        elif not self._speculating and len(rows) == len(results.scheduled_seqs):
            self._payoff.note_plain(seconds)
        self._speculating = False

    def rollback(self) -> None:
        for each, backup in self._backups.items():
            unused = backup.slot
            if each.num_computed_tokens < backup.end:
                unused, each.block_table = (
                    each.block_table[RECURRENT_STATE],
                    {**each.block_table, RECURRENT_STATE: backup.slot},
                )
                each.num_computed_tokens, self._speculating = (
                    min(each.num_computed_tokens, backup.start),
                    not each.is_finished,
                )
            self._blocks.release(unused)
        self._backups = {}

    def _guesses(self, running: list[Sequence]) -> dict[Sequence, Draft]:
        limits, guesses = self._limits, {}
        if not running or not self._payoff.allows:
            return {}
        share = MAX_CHECKED_TOKENS // len(running) - 1
        for each in filter(_may_speculate, running):
            most = min(share, min(each.num_reserved_tokens, each.max_length - 1) - len(each.tokens))
            wanted = min(most, limits.lookup_tokens)
            if wanted > 0 and (found := propose_ngram(each.tokens, wanted)):
                guesses[each] = Draft(len(found), found)
            elif self._drafting and most > 0:
                guesses[each] = Draft(min(most, limits.draft_tokens))
        return guesses

    def _draft_bytes(self, draft: Costs, rows: list[Sequence]) -> int:
        """Its first pass takes a few tokens of each row, and it guesses on a copy of each slot."""
        few, chunk = self._limits.draft_tokens + 2, self._limits.batch.mixed_prefill_step
        caches = sum(
            draft.model_spec.cache_bytes(each.num_reserved_tokens, chunk + few)
            + draft.model_spec.slot_bytes(0, 0)
            for each in rows
        )
        longest = max((each.num_reserved_tokens for each in rows), default=0)
        guessing = draft.decode_bytes([(each.num_reserved_tokens, True) for each in rows] * few)
        return caches + max(guessing, draft.prefill_bytes([(chunk, longest)]))


def _may_speculate(each: Sequence) -> bool:
    """Penalties count each token as it is sampled, right or wrong.

    A mask that is made before its step cannot cover draft tokens.
    """
    return not (each.request.sampling.uses_history or each.awaits_mask or each.has_slow_masks)
