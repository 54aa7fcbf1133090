"""The scheduler: decides what runs in each step, so that reserved memory never exceeds the budget.

When memory is short it gives up, in this order: old prompt-cache entries, padding, MLX's cached
buffers, recent entries, the size of the prefill chunk and new admissions. Last of all, it preempts
the youngest sequence.
"""

from array import array
from collections.abc import Collection
from dataclasses import replace

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.images import EncoderStep
from launcher.engine.protocol.request import EngineOutput, Failure, Request
from launcher.engine.protocol.scheduler_output import (
    DRAFT_NAN,
    MASK_LATE,
    ModelRunnerOutput,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.engine.scheduling.admission import Admission
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.grammar_matchers import GrammarBackend
from launcher.engine.scheduling.image_tokens import image_refusal, rope_shift, salted
from launcher.engine.scheduling.kv_offload.cache import DiskCache
from launcher.engine.scheduling.logits_processors.chain import ProcessorChain
from launcher.engine.scheduling.mask_scheduler import MaskScheduler
from launcher.engine.scheduling.memory_accountant import ChunkSizes, MemoryAccountant
from launcher.engine.scheduling.padding import PaddingAllowance
from launcher.engine.scheduling.prefill_scheduler import PrefillScheduler
from launcher.engine.scheduling.prompt_cache import PromptCache
from launcher.engine.scheduling.recovery import Recovery
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.reservations import Reservations
from launcher.engine.scheduling.sequence import Sequence
from launcher.engine.scheduling.spare_memory import SpareMemory
from launcher.engine.scheduling.spec_decode import NO_DRAFT, Draft, SpecPlan, SpecScheduler
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS
from launcher.text.grammar.vocabulary import Vocabulary


class Scheduler:
    """Continuous batching with chunked prefill, on block numbers and byte counts, not tensors.

    The engine gets each step from `schedule_next_decode` or, if that returns None, from `schedule`.
    It passes the step's results to `update_from_output`.
    """

    def __init__(self, config: SchedulerConfig, capacity: Capacity) -> None:
        self.config = config
        self.capacity = capacity
        model_spec = capacity.costs.model_spec
        self.blocks = BlockManager(model_spec)
        self.prompt_cache = PromptCache(
            self.blocks, config.prompt_cache_bytes, model_spec.slack_bytes
        )
        self.queue = RequestQueue(self.blocks, self.prompt_cache)
        self.disk = DiskCache(self.blocks, self.prompt_cache, self.queue.counts)
        self.padding = PaddingAllowance(capacity.costs)
        self.grammars = GrammarBackend()
        self.masks = MaskScheduler(self.queue, self.grammars)
        self._vision = model_spec.vision
        self.vocabulary: Vocabulary | None = None  # a thinking budget follows the tokens' text
        self.started: list[int] = []  # the ids of the requests that the last `schedule` started
        self.reserved_bytes = 0  # for the running sequences
        self.committed_bytes = 0  # that, plus the prompt cache, MLX's buffer cache and padding
        self.can_continue_decode = False  # the last batch may decode again without `schedule`
        self._loan_bytes = 0  # what the caches may hold beyond the capacity
        self._usable_loan_bytes = 0  # the part of it that is below the ceiling
        self._accountant = MemoryAccountant(capacity, self.blocks)
        self._admission = Admission(
            config,
            capacity,
            self.queue,
            self.blocks,
            self.prompt_cache,
            self._accountant,
            self.disk,
        )
        self._spare_memory = SpareMemory(
            config, capacity, self.blocks, self.prompt_cache, self._accountant, self.padding
        )
        self.spec_scheduler = SpecScheduler(config, capacity, self.blocks, self._accountant)
        self._prefill = PrefillScheduler(config, capacity, self.queue, self._accountant)
        self._reservations = Reservations(
            self.queue, self.blocks, self.prompt_cache, self._accountant, self.disk
        )
        self._recovery = Recovery(
            self.queue, self.blocks, self.disk, self.spec_scheduler, self.drop_prompt_cache
        )
        self._step_began = 0.0  # the start time of the step whose results come next
        self._last_batch: list[Sequence] = []  # the sequences that had work in the last step
        self._is_steady = False  # the step whose results come next is not from `schedule`
        # The last output of `schedule`, if it verifies drafts. Further steps reuse its memory.
        self._verification: SchedulerOutput | None = None

    @property
    def accepting(self) -> bool:
        """Whether other programs leave enough memory for the smallest possible request."""
        smallest_bytes = self.capacity.costs.request_bytes(1, self.capacity.min_chunk)
        return self._accountant.solo_limit_bytes >= smallest_bytes

    @property
    def can_overlap(self) -> bool:
        """Whether `schedule_next_decode` may be called before the last step's results are in."""
        return self.can_continue_decode and not self._verification

    def add(self, request: Request) -> None:
        """Queue `request`, or report a failure if it could never fit."""
        prompt = request.prompt
        arrival = next(self.queue.serial)
        refusal = self.capacity.refusal(len(prompt), request.max_tokens)
        refusal = refusal or self.capacity.grammar_refusal(request)
        refusal = refusal or image_refusal(request, self._vision)
        if refusal:
            self.queue.failures.append(EngineOutput(request.id, failure=refusal))
            return
        max_context = self.capacity.context_for(request)
        seq = Sequence(
            salted(request),
            arrival,
            turn=arrival,
            tokens=prompt if isinstance(prompt, array) else array("i", prompt),
            max_length=min(len(prompt) + (request.max_tokens or max_context), max_context),
            block_table=self.blocks.empty,
            processors=ProcessorChain.for_request(request, self.vocabulary),
            rope_shift=rope_shift(request.mm_items, self._vision, len(prompt)),
        )
        self.queue.waiting.append(seq)
        self.can_continue_decode = False

    def cancel(self, request_id: int) -> None:
        """Drop a waiting request, or mark a running one for the next `schedule` to remove."""
        queue = self.queue
        queue.waiting = [seq for seq in queue.waiting if seq.request.id != request_id]
        for seq in queue.running:
            if seq.request.id == request_id:
                seq.is_finished = True
        self.can_continue_decode = False

    def set_ceiling(self, ceiling_bytes: int, solo_ceiling_bytes: int = 0) -> None:
        """Set the memory that the machine can give to requests and caches right now.

        A sequence that runs alone may take `solo_ceiling_bytes`, if that is more.
        """
        limit_bytes = min(self.capacity.available_bytes, ceiling_bytes)
        solo_limit_bytes = min(self.capacity.available_bytes, solo_ceiling_bytes)
        self._accountant.shared_limit_bytes = limit_bytes
        self._accountant.solo_limit_bytes = max(limit_bytes, solo_limit_bytes)
        may_admit = self.queue.waiting and len(self.queue.running) < self.config.batch.parallel
        self._usable_loan_bytes = min(ceiling_bytes - limit_bytes, self._loan_bytes)
        if may_admit or limit_bytes + self._usable_loan_bytes < self.committed_bytes:
            self.can_continue_decode = False

    def set_loan(self, loan_bytes: int) -> None:
        """Let the prompt cache hold `loan_bytes` beyond the capacity. Requests get none of it."""
        self._loan_bytes = loan_bytes
        self._usable_loan_bytes = min(self._usable_loan_bytes, loan_bytes)
        self.prompt_cache.limit_bytes = self.config.prompt_cache_bytes + loan_bytes
        self.can_continue_decode = False

    def drop_prompt_cache(self) -> None:
        """Empty the prompt cache in memory, and abandon all transfers to and from disk."""
        self.prompt_cache.clear()
        self.disk.clear()
        self.can_continue_decode = False

    def schedule_next_decode(self, keys: Collection[int] = ()) -> SchedulerOutput | None:
        """Schedule another decode step for the last batch, or for its sequences with these `keys`.

        Return None if `schedule` is needed: the batch may change, or a sequence is at the end of
        a page or at its maximum length. See `can_overlap` for when this may be called.
        """
        if self.can_continue_decode and self._verification:
            return self._schedule_next_verification(self._verification)
        seqs = [seq for seq in self._last_batch if seq.key in keys] if keys else self._last_batch
        if not self.can_continue_decode or any(
            seq.num_computed_tokens % PAGE_TOKENS == 0
            or seq.num_computed_tokens >= seq.max_length - 1
            for seq in seqs
        ):
            return None
        return SchedulerOutput([self._schedule_decode(seq) for seq in seqs], continues=True)

    def schedule(self, now: float) -> SchedulerOutput:
        """Finish, preempt and admit sequences, and return the next step. None may be in flight."""
        queue = self.queue
        self._step_began = now
        self._is_steady = False
        self.blocks.unpin()
        self.spec_scheduler.rollback()
        self.masks.rewind_late()
        for seq in [seq for seq in queue.running if seq.is_finished]:
            queue.finish(seq)
        closing_bytes = self.grammars.collect_closed()
        if self.capacity.shares_host_memory:
            self._accountant.closing_grammar_bytes = closing_bytes
        self._reservations.reserve_next_pages(self.spec_scheduler.lookahead)
        self._reservations.take_snapshots()
        self.started = [seq.request.id for seq in self._admission.admit(now)]
        self.masks.poll()

        runnable = [
            seq for seq in queue.running if seq.num_prefill_tokens_left or not seq.awaits_mask
        ]
        # After a failed step, its sequences run alone for a while, to find the one at fault.
        isolated = [seq for seq in runnable if seq.is_isolated]
        active = isolated[:1] if isolated else runnable
        encoder_step, chunks = self._prefill.plan(active)
        may_speculate = not (isolated or any(seq.num_prefill_tokens_left for seq in active))
        spec_plan = self.spec_scheduler.plan(queue.running, chunks, may_speculate)
        memory = self._accountant.step_memory(
            queue.running, chunks or spec_plan.num_scheduled_tokens
        )
        memory = replace(memory, cache_bytes=memory.cache_bytes + spec_plan.draft_bytes)
        scheduler_output = self._spare_memory.divide(queue.running, memory, self._usable_loan_bytes)
        extra_bytes = self.prompt_cache.bytes + scheduler_output.buffer_bytes + self.padding.bytes
        self.reserved_bytes = memory.bytes
        self.committed_bytes = memory.bytes + extra_bytes
        scheduled_seqs = self._schedule_seqs(active, chunks, spec_plan)
        scheduler_output.scheduled_seqs = scheduled_seqs
        scheduler_output.encoder = encoder_step
        if encoder_step.work:  # if the step fails, a picture may be at fault
            idle = [seq for seq in active if seq not in self._last_batch]
            self._last_batch += [seq for seq in idle if seq.request.mm_items]
        scheduler_output.drafted = [seq.key for seq in spec_plan.drafted]
        scheduler_output.next_draft_depth = spec_plan.next_depth
        scheduler_output.blocks = self.blocks.take_changes()._replace(padding=self.padding.blocks)

        num_decoding = sum(scheduled.sampling_state is not None for scheduled in scheduled_seqs)
        all_decode = 0 < num_decoding == len(queue.running)
        # A prompt that has just been prefilled may be the prefix that a waiting sequence needs.
        may_admit = chunks and queue.waiting
        has_slow_masks = any(seq.has_slow_masks for seq in queue.running)
        self.can_continue_decode = (
            all_decode and spec_plan.can_repeat and not (may_admit or has_slow_masks)
        )
        self._verification = scheduler_output if spec_plan.drafts else None
        return scheduler_output

    def update_from_output(
        self, runner_output: ModelRunnerOutput, now: float, began: float | None = None
    ) -> list[EngineOutput]:
        """Append a step's new tokens to their sequences, and return the outputs for the clients.

        `began` is the step's start time. It is needed only when several steps are in flight.
        """
        outputs: list[EngineOutput] = []
        seqs_to_restart = []
        for seq in [seq for seq in self.queue.running if not seq.is_finished]:
            prompt_logprobs = runner_output.prompt_logprobs.get(seq.key, [])
            sampled = runner_output.sampled.get(seq.key, [])
            if sampled is MASK_LATE:
                sampled = []
            if isinstance(prompt_logprobs, Failure):
                self._recovery.fail(seq, prompt_logprobs)
            elif sampled is DRAFT_NAN:
                seqs_to_restart.append(seq)
            elif isinstance(sampled, Failure):
                self._recovery.fail(seq, sampled)
            else:
                outputs += seq.append_output(prompt_logprobs, sampled, now)
            if seq.is_finished or seq.has_slow_masks:
                self.can_continue_decode = False
        seconds = now - (began or self._step_began)
        self.spec_scheduler.update_from_output(runner_output, seconds, self._is_steady)
        self._is_steady = True
        self._step_began = now
        for seq in seqs_to_restart:
            self._recovery.restart_without_drafts(seq)
        if self.can_overlap and self.spec_scheduler.would_speculate(self.queue.running):
            self.can_continue_decode = False
        return outputs

    def recover(self, message: str) -> None:
        """Requeue the running sequences after a failed step. One that ran alone gets `message`."""
        self._recovery.requeue_all(self._last_batch or self.queue.running, message)
        self._prefill.reset()

    def take_failures(self) -> list[EngineOutput]:
        """Return the failures since the last call."""
        failures = self.queue.failures
        self.queue.failures = []
        return failures

    def _schedule_next_verification(self, first: SchedulerOutput) -> SchedulerOutput | None:
        """Give the last batch new drafts, within the memory and pages that step `first` had."""
        self.spec_scheduler.rollback()
        spec_plan = self.spec_scheduler.plan_again(self._last_batch)
        if not spec_plan:
            return None
        return replace(
            first,
            scheduled_seqs=[
                self._schedule_decode(seq, spec_plan.drafts.get(seq, NO_DRAFT))
                for seq in self._last_batch
            ],
            blocks=self.blocks.take_changes()._replace(padding=self.padding.blocks),
            encoder=EncoderStep(),
            next_draft_depth=spec_plan.next_depth,
        )

    def _schedule_seqs(
        self, active: list[Sequence], chunks: ChunkSizes, spec_plan: SpecPlan
    ) -> list[ScheduledSeq]:
        """Allocate the step's blocks, and list its prefill chunks and decodes.

        A sequence that finishes its prefill in this step has both.
        """
        scheduled_seqs = []
        self._last_batch = []
        for seq in active:
            start = seq.num_computed_tokens
            num_prefill_tokens = chunks.get(seq, 0)
            if seq.num_prefill_tokens_left and not num_prefill_tokens:
                # Allocate its pages early, so that sequences that start together share a slab.
                if self.padding.blocks.get(FULL_ATTENTION):
                    seq.block_table = self.blocks.extend(
                        seq.block_table, start, seq.num_reserved_tokens, 1
                    )
                continue
            draft = spec_plan.drafts.get(seq, NO_DRAFT)
            num_tokens = num_prefill_tokens or 1 + draft.num_draft_tokens
            chunk_size = self._accountant.chunk_size(seq, {seq: num_tokens})
            seq.num_computed_tokens += num_prefill_tokens
            decodes = not (seq.num_prefill_tokens_left or seq.snapshot_due or seq.awaits_mask)
            end = seq.num_computed_tokens + (1 if decodes else 0) + draft.num_draft_tokens
            seq.block_table = self.blocks.extend(
                seq.block_table, end, seq.num_reserved_tokens, chunk_size
            )
            self._last_batch.append(seq)
            if num_prefill_tokens:
                scheduled_seqs.append(self._prefill.schedule_chunk(seq, start))
            if decodes:
                scheduled_seqs.append(self._schedule_decode(seq, draft))
        return scheduled_seqs

    def _schedule_decode(self, seq: Sequence, draft: Draft = NO_DRAFT) -> ScheduledSeq:
        """Schedule the last token of `seq`. Draft tokens count as computed only once accepted."""
        position = seq.num_computed_tokens
        seq.num_computed_tokens += 1
        return ScheduledSeq(
            seq.tokens[-1:],
            position,
            seq.block_table,
            wants_logits=True,
            sampling_state=seq.sampling_state,
            num_draft_tokens=draft.num_draft_tokens,
            draft_token_ids=draft.draft_token_ids,
            rope_shift=seq.rope_shift,
        )
