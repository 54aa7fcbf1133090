"""Scheduling prefill: which pictures are encoded in a step, and which chunks of prompts run."""

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.images import EncoderStep
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.scheduling.chunked_prefill import allocate_prefill_tokens, keep_images_whole
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.encoder_scheduler import EncoderScheduler
from launcher.engine.scheduling.image_tokens import rope_shift
from launcher.engine.scheduling.memory_accountant import ChunkSizes, MemoryAccountant
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.score_limit import within_score_limit
from launcher.planning.memory_estimate import largest_chunk


class PrefillScheduler:
    """Spends each step's token budget, within the memory that the running sequences leave."""

    def __init__(
        self,
        config: SchedulerConfig,
        capacity: Capacity,
        queue: RequestQueue,
        accountant: MemoryAccountant,
    ) -> None:
        self._config = config
        self._capacity = capacity
        self._queue = queue
        self._accountant = accountant
        self._vision = capacity.costs.model_spec.vision
        self._encoder = self._vision and EncoderScheduler(self._vision, queue.counts)

    def reset(self) -> None:
        """Forget all encoded pictures, after the device has dropped them."""
        if self._encoder:
            self._encoder.reset()

    def plan(self, active: list[Sequence]) -> tuple[EncoderStep, ChunkSizes]:
        """Return a step's work on pictures, and the chunks that take the rest of its budget."""
        batch = self._config.batch
        prefilling = [seq for seq in active if seq.num_prefill_tokens_left]
        is_mixed = len(prefilling) < len(active)
        token_budget = batch.mixed_prefill_step if is_mixed else batch.prefill_step
        encoder_step = EncoderStep()
        if self._encoder:
            encoder_step, token_budget = self._encoder.schedule(prefilling, token_budget)
        ready = [seq for seq in prefilling if seq.max_chunk_size]
        chunks = self._choose_chunks(ready, token_budget) if ready and token_budget else {}
        return encoder_step, chunks

    def schedule_chunk(self, seq: Sequence, start: int) -> ScheduledSeq:
        """Describe the chunk of `seq` from `start` to `num_computed_tokens`, which has blocks."""
        stop = seq.num_computed_tokens
        scheduled = ScheduledSeq(
            seq.tokens[start:stop], start, seq.block_table, next_token=seq.tokens[stop]
        )
        if self._encoder and seq.request.mm_items:
            scheduled = scheduled._replace(
                images=self._encoder.parts(seq, start, stop),
                rope_shift=rope_shift(seq.request.mm_items, self._vision, start),
            )
        if seq.needs_prompt_logprobs:
            return scheduled._replace(wants_logits=True, prompt_logprobs_for=seq.sampling_state)
        return scheduled

    def _choose_chunks(self, prefilling: list[Sequence], max_budget: int) -> ChunkSizes:
        """Choose the step's prefill chunks, with the largest token budget that fits in memory."""
        max_prefill = self._config.batch.max_prefill

        def fits(token_budget: int) -> bool:
            chunks = allocate_prefill_tokens(prefilling, token_budget, max_prefill)
            sizes = [(size, seq.num_computed_tokens + size) for seq, size in chunks.items()]
            is_modest = within_score_limit(self._capacity.costs, sizes)
            return is_modest and self._accountant.fits(self._queue.running, chunks)

        needs_logprobs = any(seq.needs_prompt_logprobs for seq in prefilling)
        min_budget = 1 if needs_logprobs else self._capacity.min_chunk
        token_budget = largest_chunk(max_budget, min_budget, fits)
        max_seqs = max_prefill if fits(token_budget) else 1
        chunks = allocate_prefill_tokens(prefilling, token_budget, max_seqs)
        if self._vision and self._vision.is_bidirectional:
            return keep_images_whole(chunks, prefilling[0])
        return chunks
