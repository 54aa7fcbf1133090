"""Deciding what runs in each step, so that reservations never pass the budget.

When memory is short it gives up, in this order: old prompt-cache entries, padding, cached buffers,
recent entries, the size of the prefill chunk, new admissions, and last the youngest request.
"""

from array import array
from collections.abc import Collection
from dataclasses import replace

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.request import EngineOutput, Failure, Request
from launcher.engine.protocol.scheduler_output import (
    MASK_LATE,
    ModelRunnerOutput,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.engine.scheduling.admission import Admission
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.chunked_prefill import allocate_prefill_tokens
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.grammar_matchers import GrammarBackend, wait_for_any
from launcher.engine.scheduling.kv_offload.cache import DiskCache
from launcher.engine.scheduling.memory_accountant import Chunks, MemoryAccountant, StepMemory
from launcher.engine.scheduling.padding import PaddingAllowance
from launcher.engine.scheduling.prefixes import cache_entry_of
from launcher.engine.scheduling.prompt_cache import RECENT_ENTRIES, PromptCache
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.engine.scheduling.spec_decode import NO_DRAFT, Draft, SpecPlan, SpecScheduler
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, RECURRENT_STATE, whole_pages
from launcher.planning.memory_estimate import largest_chunk


class Scheduler:
    def __init__(self, limits: SchedulerConfig, room: Capacity) -> None:
        self.config, self.capacity = limits, room
        shape = room.costs.model_spec
        self.blocks = BlockManager(shape)
        self.prompt_cache = PromptCache(self.blocks, limits.prompt_cache_bytes, shape.slack_bytes)
        self.queue = RequestQueue(self.blocks, self.prompt_cache)
        self.disk = DiskCache(self.blocks, self.prompt_cache, self.queue.counts)
        self.padding = PaddingAllowance(room.costs)
        self.grammars = GrammarBackend()
        self.started: list[int] = []  # the requests that the last `schedule` started
        self.reserved_bytes = 0
        self.committed_bytes = 0  # reservations, and all that the caches may hold beside them
        self.can_continue_decode = False  # the last step's rows may go on as they are
        self._reservations = MemoryAccountant(room, self.blocks)
        self._admission = Admission(
            limits, room, self.queue, self.blocks, self.prompt_cache, self._reservations, self.disk
        )
        self._guesser = SpecScheduler(limits, room.draft, self.blocks, self._reservations)
        self._since = 0.0  # when the step whose results come next began
        self._stepping: list[Sequence] = []  # those that have work in the last step

    @property
    def accepting(self) -> bool:
        shortest = self.capacity.costs.request_bytes(1, self.capacity.min_chunk)
        return self._reservations.limit_bytes >= shortest

    def add(self, request: Request) -> None:
        prompt, arrival = request.prompt, next(self.queue.serial)
        refusal = self.capacity.refusal(len(prompt), request.max_tokens)
        if refusal := refusal or self.capacity.grammar_refusal(request):
            self.queue.failures.append(EngineOutput(request.id, failure=refusal))
            return
        context = self.capacity.context_for(request)
        length = min(len(prompt) + (request.max_tokens or context), context)
        tokens = prompt if isinstance(prompt, array) else array("i", prompt)
        self.queue.waiting.append(
            Sequence(request, arrival, arrival, tokens, length, self.blocks.empty)
        )
        self.can_continue_decode = False

    def cancel(self, request_id: int) -> None:
        roster = self.queue
        roster.waiting = [each for each in roster.waiting if each.request.id != request_id]
        for each in roster.running:
            each.is_finished |= each.request.id == request_id
        self.can_continue_decode = False

    def set_ceiling(self, ceiling_bytes: int, solo_ceiling_bytes: int = 0) -> None:
        """Set what the machine can give to requests and caches right now.

        A request that runs alone may take `solo_ceiling_bytes`, if that is more.
        """
        limit = min(self.capacity.available_bytes, ceiling_bytes)
        self._reservations.shared_limit_bytes = limit
        self._reservations.limit_bytes = max(
            limit, min(self.capacity.available_bytes, solo_ceiling_bytes)
        )
        may_admit = self.queue.waiting and len(self.queue.running) < self.config.batch.parallel
        if may_admit or limit < self.committed_bytes:
            self.can_continue_decode = False

    def drop_prompt_cache(self) -> None:
        self.prompt_cache.clear()
        self.disk.clear()
        self.can_continue_decode = False

    def schedule_next_decode(self, keys: Collection[int] = ()) -> SchedulerOutput | None:
        """Let the same rows, or those with these keys, decode again if that needs no decision."""
        rows = [each for each in self._stepping if each.key in keys] if keys else self._stepping
        if not self.can_continue_decode or any(
            each.num_computed_tokens % PAGE_TOKENS == 0
            or each.num_computed_tokens >= each.max_length - 1
            for each in rows
        ):
            return None
        return SchedulerOutput([self._decode(each) for each in rows], continues=True)

    def schedule(self, now: float) -> SchedulerOutput:
        roster, self._since = self.queue, now
        self.blocks.unpin()
        self._guesser.rollback()
        self._rewind_late()
        for each in [each for each in roster.running if each.is_finished]:
            roster.finish(each)
        closing_bytes = self.grammars.collect_closed()
        if self.capacity.shares_host_memory:
            self._reservations.closing_grammar_bytes = closing_bytes
        self._grow()
        for each in roster.running:
            if each.snapshot_due:
                self._snapshot(each)
        self.started = [each.request.id for each in self._admission.admit(now)]
        self._poll_matchers()

        runnable = [
            seq for seq in roster.running if seq.num_prefill_tokens_left or not seq.awaits_mask
        ]
        # After a failed step its requests run singly for a while, to find the one at fault.
        active = [seq for seq in runnable if seq.is_isolated][:1] or runnable
        chunks = self._cut_chunks(active)
        plan = self._guesser.plan(roster.running, chunks, may_guess=active is runnable)
        need = self._reservations.need(roster.running, chunks or plan.num_scheduled_tokens)
        step = self._share_memory(replace(need, cache_bytes=need.cache_bytes + plan.draft_bytes))
        step.scheduled_seqs = self._assign(active, chunks, plan)
        step.drafted = [each.key for each in plan.drafted]
        step.blocks = self.blocks.take_changes()._replace(padding=self.padding.blocks)

        decoding = sum(work.sampling_state is not None for work in step.scheduled_seqs)
        # Once a prompt is read, it may lend its prefix to those that wait for it.
        changes = plan.drafts or (chunks and roster.waiting)
        slow_masks = any(seq.has_slow_masks for seq in roster.running)
        self.can_continue_decode = 0 < decoding == len(roster.running) and not (
            changes or slow_masks
        )
        return step

    def update_from_output(
        self, results: ModelRunnerOutput, now: float, began: float | None = None
    ) -> list[EngineOutput]:
        """Take each row's new tokens: one, or several after a speculative step."""
        outputs: list[EngineOutput] = []
        for each in [each for each in self.queue.running if not each.is_finished]:
            scored, sampled = (
                results.prompt_logprobs.get(each.key, []),
                results.sampled.get(each.key, []),
            )
            if sampled is MASK_LATE:
                sampled = []
            if isinstance(scored, list) and isinstance(sampled, list):
                outputs += each.append_output(scored, sampled, now)
            else:
                failure = next(r for r in (scored, sampled) if isinstance(r, Failure))
                self.queue.fail(each, failure)
                if failure.code == "engine_error":
                    self.drop_prompt_cache()  # its snapshots hold the same bad state
                    self.disk.forget(each)
                each.is_finished, each.num_computed_tokens = True, 0
            self.can_continue_decode &= not (each.is_finished or each.has_slow_masks)
        self._guesser.update_from_output(results, now - (began or self._since))
        self._since = now
        self.can_continue_decode = self.can_continue_decode and not self._guesser.would_speculate(
            self.queue.running
        )
        return outputs

    def recover(self, message: str) -> None:
        """A step failed, and all state is lost. A request that was alone in it is at fault."""
        roster = self.queue
        suspects = [each for each in self._stepping or roster.running if not each.is_finished]
        self._guesser.rollback()
        for each in list(roster.running):
            each.num_computed_tokens = 0
            (roster.finish if each.is_finished else roster.requeue)(each)
        self.drop_prompt_cache()
        for each in suspects:
            each.isolated_until = len(each.tokens) + 2**each.failed_steps
            each.failed_steps += 1
        if len(suspects) == 1:
            roster.fail(suspects[0], Failure("engine_error", message))

    def take_failures(self) -> list[EngineOutput]:
        failures, self.queue.failures = self.queue.failures, []
        return failures

    def wait_for_masks(self) -> None:
        """Wait briefly for a mask that a sequence lacks, when nothing else can run."""
        wait_for_any(seq.matcher for seq in self.queue.running if seq.matcher and seq.awaits_mask)

    def _rewind_late(self) -> None:
        """Put each sequence whose mask was late back before its last token, to feed that again.

        Recurrent state cannot go back, so such a sequence resumes from the prompt cache.
        """
        for seq in list(self.queue.running):
            if not (seq.matcher and seq.matcher.take_late()):
                continue
            self.queue.counts["late_masks"] += 1
            seq.num_late_masks += 1
            last_position = len(seq.tokens) - 1
            if RECURRENT_STATE in seq.block_table and seq.num_computed_tokens > last_position:
                seq.num_computed_tokens = 0
                if not seq.is_finished:
                    self.queue.requeue(seq)
            else:
                seq.num_computed_tokens = min(seq.num_computed_tokens, last_position)

    def _poll_matchers(self) -> None:
        """Start the matchers of new sequences, and see which sequences have their next mask."""
        for seq in self.queue.running:
            request = seq.request
            if request.grammar and not seq.matcher:
                prompt_length = len(request.prompt)
                seq.matcher = self.grammars.open(request.grammar, prompt_length, seq.num_late_masks)
            if seq.matcher:
                seq.matcher.poll(seq.tokens)

    def _grow(self) -> None:
        """Reserve the next page where it is due, and pause the youngest until all of it fits."""
        running, grew = self.queue.running, False
        for each in running:
            each.block_table = self.blocks.remove_skipped_blocks(
                each.block_table, each.num_computed_tokens
            )
            wanted = whole_pages(each.num_computed_tokens + 1)
            grew |= wanted > each.num_reserved_tokens
            each.num_reserved_tokens = max(wanted, each.num_reserved_tokens)
        # The last one keeps what it holds, so that pressure from outside costs no work.
        while not self._make_room() and len(running) > (not grew):
            self.queue.preempt(running[-1])

    def _make_room(self, more_bytes: int = 0) -> bool:
        """Whether the running requests fit, once blocks on their way to the disk are let go."""
        while not self._reservations.fits(self.queue.running, None, more_bytes):
            if not self.disk.drop_transfer():
                return False
        return True

    def _snapshot(self, each: Sequence) -> None:
        """Pages are only referred to. A slot must be copied, since the sequence goes on in it."""
        del each.snapshot_at[0]
        entry = cache_entry_of(each, is_snapshot=True)
        slots = entry.block_table.get(RECURRENT_STATE, ())
        if self._make_room(self.blocks.bytes_of(slots)):
            table = self.blocks.copy_slot(entry.block_table)
            self.prompt_cache.insert(replace(entry, block_table=table))
            self.blocks.release(table.get(RECURRENT_STATE, ()))

    def _cut_chunks(self, active: list[Sequence]) -> Chunks:
        batch, readers = (
            self.config.batch,
            [each for each in active if each.num_prefill_tokens_left],
        )
        if not readers:
            return {}

        def fits(tokens: int) -> bool:
            chunks = allocate_prefill_tokens(readers, tokens, batch.max_prefill)
            return self._reservations.fits(self.queue.running, chunks)

        step = batch.mixed_prefill_step if len(readers) < len(active) else batch.prefill_step
        step = largest_chunk(
            step,
            1 if any(e.needs_prompt_logprobs for e in readers) else self.capacity.min_chunk,
            fits,
        )
        return allocate_prefill_tokens(readers, step, batch.max_prefill if fits(step) else 1)

    def _share_memory(self, need: StepMemory) -> SchedulerOutput:
        """Divide what the requests leave between the prompt cache, MLX's buffers and padding."""
        cache = self.prompt_cache
        reservations = self._reservations
        limit = max(reservations.shared_limit_bytes, min(need.bytes, reservations.limit_bytes))
        # Cutting an entry short may copy one layer of it.
        working = max(
            need.working_bytes, cache.max_entry_length * self.capacity.costs.context_bytes
        )
        left = limit - need.cache_bytes - working
        padding, running = self.padding, self.queue.running
        before_old = self.config.buffer_bytes + padding.wanted_bytes(running)
        cache.evict(left - before_old, num_spared=RECENT_ENTRIES)
        cache.evict(min(left, cache.limit_bytes))
        buffers = min(self.config.buffer_bytes, max(left - cache.bytes, 0))
        unused_kv = (self.capacity.kv_budget_bytes or limit) - need.cache_bytes
        padding.allow(
            running, self.blocks.cached_bytes, min(left - cache.bytes - buffers, unused_kv)
        )
        self.reserved_bytes = need.bytes
        self.committed_bytes = need.bytes + cache.bytes + buffers + padding.bytes
        active = max(limit - buffers - working, 0)
        return SchedulerOutput(buffer_bytes=buffers, active_bytes=active, working_bytes=working)

    def _assign(self, active: list[Sequence], chunks: Chunks, plan: SpecPlan) -> list[ScheduledSeq]:
        work, self._stepping = [], []
        for each in active:
            start, count = each.num_computed_tokens, chunks.get(each, 0)
            if each.num_prefill_tokens_left and not count:
                if self.padding.blocks.get(
                    FULL_ATTENTION
                ):  # those that start together then share a slab
                    each.block_table = self.blocks.extend(
                        each.block_table, start, each.num_reserved_tokens, 1
                    )
                continue
            guess = plan.drafts.get(each, NO_DRAFT)
            chunk = self._reservations.chunk(each, {each: count or 1 + guess.num_draft_tokens})
            each.num_computed_tokens += count
            decodes = not (each.num_prefill_tokens_left or each.snapshot_due or each.awaits_mask)
            end = each.num_computed_tokens + decodes + guess.num_draft_tokens
            each.block_table = self.blocks.extend(
                each.block_table, end, each.num_reserved_tokens, chunk
            )
            self._stepping.append(each)
            if count:
                chunk_work = ScheduledSeq(
                    each.tokens[start : each.num_computed_tokens], start, each.block_table
                )
                work.append(
                    chunk_work._replace(wants_logits=True, prompt_logprobs_for=each.sampling_state)
                    if each.needs_prompt_logprobs
                    else chunk_work
                )
            if decodes:
                work.append(self._decode(each, guess))
        return work

    def _decode(self, each: Sequence, guess: Draft = NO_DRAFT) -> ScheduledSeq:
        each.num_computed_tokens += 1
        return ScheduledSeq(
            each.tokens[-1:],
            each.num_computed_tokens - 1,
            each.block_table,
            True,
            each.sampling_state,
            *guess,
        )
