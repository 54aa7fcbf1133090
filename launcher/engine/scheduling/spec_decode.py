"""Scheduling speculative decoding: which sequences get draft tokens, and how many."""

from collections import defaultdict
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakSet

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, ModelRunnerOutput
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.draft_depth import DraftDepth
from launcher.engine.scheduling.memory_accountant import ChunkSizes, MemoryAccountant
from launcher.engine.scheduling.ngram_proposer import propose_ngram
from launcher.engine.scheduling.rollback import StateRollback
from launcher.engine.scheduling.sequence import Sequence
from launcher.engine.scheduling.spec_throttle import SpecThrottle
from launcher.memory.costs import Costs
from launcher.memory.model_spec import count_pages, whole_pages

_TRUSTED_NGRAM = 6  # tokens; a shorter repeat never takes the place of a head's draft


class Draft(NamedTuple):
    """The draft tokens that one sequence verifies in a step."""

    num_draft_tokens: int = 0
    draft_token_ids: Tokens[int] = ()  # from n-gram lookup; empty if a `Proposer` has them


NO_DRAFT = Draft()


@dataclass
class SpecPlan:
    """The speculation of one step."""

    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    drafted: list[Sequence] = field(default_factory=list)  # those with a cache in the draft model
    draft_bytes: int = 0  # for those caches, and for the draft model's activations
    next_depth: int = 0  # of the step after this one, if a head may draft that ahead
    can_repeat: bool = True  # if not, the next step needs a whole plan even for the same batch

    @property
    def num_scheduled_tokens(self) -> ChunkSizes:
        """The tokens of each sequence that need memory: the more of this step's and the next's."""
        return {
            seq: 1 + max(draft.num_draft_tokens, self.next_depth)
            for seq, draft in self.drafts.items()
        }


class SpecScheduler:
    """Plans the draft tokens of each step, within the memory that the sequences leave."""

    def __init__(
        self,
        config: SchedulerConfig,
        capacity: Capacity,
        blocks: BlockManager,
        accountant: MemoryAccountant,
    ) -> None:
        self._config = config
        self._draft_costs = capacity.draft  # None without a draft model
        self._head = capacity.costs.model_spec.draft_head
        self._may_draft_ahead = bool(self._head and not self._head.block_size)
        self._depth = DraftDepth(config.draft_tokens)
        self._next_depth = 0  # as the last step's plan has promised
        self._planned_tokens: ChunkSizes = {}  # for which the last whole plan found memory
        self._accountant = accountant
        # Speculation may lose under load and win for one client, so each batch size has a throttle.
        self._throttles: defaultdict[int, SpecThrottle] = defaultdict(SpecThrottle)
        self._is_timed = True
        self._batch_keys: list[int] = []
        self._rollback = StateRollback(blocks)
        self._without_drafts = WeakSet[Sequence]()
        self._uses_draft_model = False  # the last plan had memory and a sequence for it
        self._is_speculating = False  # the step verifies drafts, or recomputes after a rollback

    @property
    def _throttle(self) -> SpecThrottle:
        return self._throttles[len(self._batch_keys)]

    def ignore_times(self) -> None:
        """Speculate from now on, at the full depth, whether or not that is faster."""
        self._throttles.clear()
        self._depth = DraftDepth(self._config.draft_tokens)
        self._is_timed = False

    def disable_drafts(self, seq: Sequence) -> None:
        """Give `seq` no more draft tokens."""
        self._without_drafts.add(seq)

    def would_speculate(self, running: list[Sequence]) -> bool:
        return bool(self._choose_drafts(running))

    def lookahead(self, seq: Sequence) -> int:
        """Return the tokens beyond its next that `seq` needs pages for: a block drafter's block."""
        if not (self._head and self._head.block_size):
            return 0
        return max(min(self._config.draft_tokens, seq.max_length - seq.num_computed_tokens - 1), 0)

    def plan(self, running: list[Sequence], chunks: ChunkSizes, may_speculate: bool) -> SpecPlan:
        """Choose the next step's drafts, and prepare to roll them back.

        A step with prefill `chunks` has no drafts, but the draft model keeps its caches.
        """
        batch_keys = [seq.key for seq in running]
        if batch_keys != self._batch_keys:
            self._batch_keys = batch_keys
            self._throttle.note_batch_change(sum(len(seq.tokens) for seq in running))
            self._next_depth = 0
        plan = SpecPlan()
        if self._draft_costs and 2 * len(running) <= MAX_CHECKED_TOKENS:  # one draft token each
            plan.drafted = [seq for seq in running if self._can_speculate(seq)]
            plan.draft_bytes = self._draft_bytes(self._draft_costs, plan.drafted)
            if not self._accountant.fits_with_extra(running, chunks, plan.draft_bytes):
                plan = SpecPlan()
        self._uses_draft_model = bool(plan.drafted)
        if may_speculate and not chunks and self._may_draft_ahead and self._allows(running):
            self._reserve_pages_ahead(running)
        drafts = self._choose_drafts(running) if may_speculate and not chunks else {}
        if drafts:
            backup_bytes = self._rollback.extra_bytes(drafts)
            candidate = replace(
                plan,
                drafts=drafts,
                next_depth=self._choose_next_depth(drafts),
                can_repeat=bool(self._head) and not backup_bytes,
            )
            num_tokens = candidate.num_scheduled_tokens
            extra_bytes = plan.draft_bytes + backup_bytes
            if self._accountant.fits_with_extra(running, num_tokens, extra_bytes):
                plan = candidate
        self._planned_tokens = plan.num_scheduled_tokens
        return self._begin(plan)

    def plan_again(self, running: list[Sequence]) -> SpecPlan | None:
        """Choose new drafts for the same batch, or return None if they need memory or pages."""
        self._throttle.note_steady()
        drafts = self._choose_drafts(running)
        plan = SpecPlan(drafts, next_depth=self._choose_next_depth(drafts))
        num_tokens = plan.num_scheduled_tokens
        for seq in running:
            if num_tokens.get(seq, 1) > self._planned_tokens.get(seq, 1):
                return None
            if not self._has_pages(seq, drafts.get(seq, NO_DRAFT)):
                return None
        return self._begin(plan) if drafts else None

    def update_from_output(
        self, runner_output: ModelRunnerOutput, seconds: float, is_steady: bool
    ) -> None:
        """Note the draft tokens that have run, and give the throttle the step's time.

        A step is steady if it followed the one before without a whole new schedule.
        """
        seconds = seconds if self._is_timed else 0
        decoded = {
            scheduled.sampling_state.key: scheduled
            for scheduled in runner_output.scheduled_seqs
            if scheduled.sampling_state
        }
        has_prefilled = len(decoded) < len(runner_output.scheduled_seqs)
        only_decoded = not (has_prefilled or runner_output.has_encoded)
        self._rollback.update_from_output(runner_output)
        if self._is_speculating and decoded and not runner_output.draft_prefilled:
            num_sampled = sum(
                len(tokens) for tokens in runner_output.sampled.values() if isinstance(tokens, list)
            )
            self._throttle.note_speculative(seconds, num_sampled / len(decoded))
            self._note_proposals(runner_output, seconds)
        elif not self._is_speculating and only_decoded:
            num_context_tokens = sum(scheduled.position for scheduled in decoded.values())
            self._throttle.note_plain(seconds, is_steady or not self._is_timed, num_context_tokens)
        self._is_speculating = False

    def rollback(self) -> None:
        """Take the last step's rejected draft tokens out of recurrent state."""
        self._is_speculating |= self._rollback.finish()

    def _begin(self, plan: SpecPlan) -> SpecPlan:
        self._is_speculating |= bool(plan.drafts)
        self._next_depth = plan.next_depth
        self._rollback.prepare(plan.drafts)
        return plan

    def _allows(self, running: list[Sequence]) -> bool:
        """Return whether speculation pays, and a step has room for a draft token of each."""
        return self._throttle.allows and 0 < 2 * len(running) <= MAX_CHECKED_TOKENS

    def _choose_next_depth(self, drafts: dict[Sequence, Draft]) -> int:
        """Return the depth to draft ahead, or 0 while n-gram lookup does all the drafting."""
        uses_head = any(not draft.draft_token_ids for draft in drafts.values())
        is_wanted = uses_head and self._may_draft_ahead
        return self._depth.choose(len(self._batch_keys)) if is_wanted else 0

    def _wanted_tokens(self, seq: Sequence) -> int:
        """Return the tokens that `seq` needs pages for, to verify drafts and draft the next."""
        lookahead = 2 * self._config.draft_tokens if self._may_draft_ahead else self.lookahead(seq)
        return min(seq.num_computed_tokens + 1 + lookahead, seq.max_length)

    def _reserve_pages_ahead(self, running: list[Sequence]) -> None:
        """Reserve each sequence's next page early if it fits, so that no draft is cut short."""
        for seq in running:
            num_reserved_tokens = seq.num_reserved_tokens
            if self._wanted_tokens(seq) > num_reserved_tokens:
                seq.num_reserved_tokens = whole_pages(self._wanted_tokens(seq))
                if not self._accountant.fits_with_extra(running, {}, 0):
                    seq.num_reserved_tokens = num_reserved_tokens

    def _has_pages(self, seq: Sequence, draft: Draft) -> bool:
        """Return whether `seq` can verify `draft` with the pages that it has."""
        num_pages = count_pages(seq.num_computed_tokens + 1 + draft.num_draft_tokens)
        tables = (blocks for kv_group, blocks in seq.block_table.items() if kv_group.paged)
        is_reserved = self._wanted_tokens(seq) <= seq.num_reserved_tokens
        return is_reserved and all(len(pages) >= num_pages for pages in tables)

    def _note_proposals(self, runner_output: ModelRunnerOutput, seconds: float) -> None:
        """Tell the choice of depth how the drafts of a draft model or head have fared."""
        scheduled_seqs = runner_output.scheduled_seqs
        outcomes = [
            (seq.num_draft_tokens, len(tokens) - 1)
            for seq in scheduled_seqs
            if seq.needs_proposal and isinstance(tokens := runner_output.sampled[seq.key], list)
        ]
        if outcomes and not any(seq.draft_token_ids for seq in scheduled_seqs):
            self._depth.note(len(self._batch_keys), outcomes, seconds)

    def _choose_drafts(self, running: list[Sequence]) -> dict[Sequence, Draft]:
        """Give each sequence an n-gram draft, or else one from the draft model or head.

        A head is right more often than a short n-gram, so only a longer draft replaces its own.
        """
        if not self._allows(running):
            return {}
        depth = 0
        if self._head or self._uses_draft_model:
            depth = self._next_depth or self._depth.choose(len(running))
        min_ngram_tokens = max(depth + 1, _TRUSTED_NGRAM) if self._head else 1
        drafts = {}
        max_per_seq = MAX_CHECKED_TOKENS // len(running) - 1
        for seq in filter(self._can_speculate, running):
            num_tokens_left = min(seq.num_reserved_tokens, seq.max_length - 1) - len(seq.tokens)
            max_draft_tokens = min(max_per_seq, num_tokens_left)
            max_ngram_tokens = min(max_draft_tokens, self._config.lookup_tokens)
            looks_up = max_ngram_tokens >= min_ngram_tokens
            token_ids = propose_ngram(seq.tokens, max_ngram_tokens) if looks_up else ()
            if len(token_ids) >= min_ngram_tokens:
                drafts[seq] = Draft(len(token_ids), token_ids)
            elif min(max_draft_tokens, depth) > 0:
                drafts[seq] = Draft(min(max_draft_tokens, depth))
        return drafts

    def _draft_bytes(self, draft_costs: Costs, seqs: list[Sequence]) -> int:
        """Return the draft model's memory for `seqs`: its caches and its activations.

        Its first pass in a step catches up on a few tokens of each sequence. It then proposes on a
        copy of each slot.
        """
        model_spec = draft_costs.model_spec
        num_catch_up = self._config.draft_tokens + 2
        chunk_size = self._config.batch.mixed_prefill_step
        cache_bytes = sum(
            model_spec.cache_bytes(seq.num_reserved_tokens, chunk_size + num_catch_up)
            + model_spec.slot_bytes(0, 0)
            for seq in seqs
        )
        greedy_rows = [(seq.num_reserved_tokens, True) for seq in seqs]
        decode_bytes = draft_costs.decode_bytes(greedy_rows * num_catch_up)
        max_context = max((seq.num_reserved_tokens for seq in seqs), default=0)
        prefill_bytes = draft_costs.prefill_bytes([(chunk_size, max_context)])
        return cache_bytes + max(decode_bytes, prefill_bytes)

    def _can_speculate(self, seq: Sequence) -> bool:
        """Return whether `seq` may have drafts. A mask that is computed before a step has none."""
        return not (seq in self._without_drafts or seq.awaits_mask or seq.has_slow_masks)
