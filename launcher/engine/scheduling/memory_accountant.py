"""Working out the memory that a set of sequences needs for one step, and whether it fits."""

from collections.abc import Mapping
from dataclasses import dataclass

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.sequence import Sequence

# The tokens that a sequence computes in one step: a prefill chunk, or its last token and a draft.
ChunkSizes = Mapping[Sequence, int]


@dataclass(frozen=True)
class StepMemory:
    """The memory of one step."""

    cache_bytes: int  # KV and recurrent state, including reserved blocks not yet allocated
    working_bytes: int  # activations, logits and grammar matchers

    @property
    def bytes(self) -> int:
        return self.cache_bytes + self.working_bytes


class MemoryAccountant:
    """Checks a step's memory against the limits, which fall while other programs need memory."""

    def __init__(self, capacity: Capacity, blocks: BlockManager) -> None:
        self.solo_limit_bytes = capacity.available_bytes  # for one sequence, with nothing beside it
        # For several sequences, or for one beside the prompt cache and MLX's buffer cache.
        self.shared_limit_bytes = capacity.available_bytes
        self.closing_grammar_bytes = 0  # of matchers that are still busy after their sequence left
        self._capacity = capacity
        self._blocks = blocks

    def step_memory(self, running: list[Sequence], chunks: ChunkSizes | None = None) -> StepMemory:
        """Return the memory for a step over `chunks`, and for every sequence's reserved tokens.

        Without `chunks`, this is the minimum that lets every sequence reach its next page.
        """
        chunks = chunks or {}
        blocks = self._blocks
        missing_bytes = sum(
            blocks.missing_bytes(
                seq.block_table, seq.num_reserved_tokens, self.chunk_size(seq, chunks)
            )
            for seq in running
        )
        working_bytes = self._working_bytes(running, chunks) + self.closing_grammar_bytes
        return StepMemory(blocks.running_bytes + missing_bytes, working_bytes)

    def alone_bytes(self, seq: Sequence) -> int:
        """Return the memory that `seq` needs if it runs alone and reuses no prefix."""
        model_spec = self._capacity.costs.model_spec
        cache_bytes = model_spec.cache_bytes(seq.num_reserved_tokens, self.chunk_size(seq, {}))
        return cache_bytes + self._working_bytes([seq], {})

    def fits(
        self, running: list[Sequence], chunks: ChunkSizes | None = None, more_cache_bytes: int = 0
    ) -> bool:
        """Return whether the step and `more_cache_bytes` fit both the limit and `kv.budget`."""
        memory = self.step_memory(running, chunks)
        kv_budget_bytes = self._capacity.kv_budget_bytes
        if kv_budget_bytes is not None and memory.cache_bytes + more_cache_bytes > kv_budget_bytes:
            return False
        limit_bytes = self.shared_limit_bytes if len(running) > 1 else self.solo_limit_bytes
        return memory.bytes + more_cache_bytes <= limit_bytes

    def fits_with_extra(
        self, running: list[Sequence], chunks: ChunkSizes, extra_bytes: int
    ) -> bool:
        """Return whether the step fits beside `extra_bytes`, which `kv.budget` does not count."""
        total_bytes = self.step_memory(running, chunks).bytes + extra_bytes
        return total_bytes <= self.shared_limit_bytes and self.fits(running, chunks)

    def chunk_size(self, seq: Sequence, chunks: ChunkSizes) -> int:
        """Return the most tokens that `seq` may compute in one step.

        A sliding layer holds its window plus this many tokens, so its reservation depends on it.
        """
        min_size = self._capacity.min_chunk if seq.num_prefill_tokens_left else 1
        return max(chunks.get(seq, 0), min_size)

    def _working_bytes(self, running: list[Sequence], chunks: ChunkSizes) -> int:
        """Return the peak of a step's encoding, prefill, logprobs and decode, plus its grammars."""
        capacity = self._capacity
        costs = capacity.costs
        with_grammar = [seq for seq in running if seq.request.grammar]
        # The rows are sampled together, so one that needs more than an argmax costs all of them.
        is_argmax = all(seq.request.is_plain_greedy for seq in running)
        logits_rows = [
            (min(seq.num_reserved_tokens, seq.max_length), is_argmax)
            for seq in running
            for _ in range(1 if seq.num_prefill_tokens_left else chunks.get(seq, 1))
        ]
        peak_bytes = costs.decode_bytes(
            logits_rows, num_draft_tokens=len(logits_rows) - len(running)
        )
        longest_prompt = max(
            (len(seq.tokens) for seq in running if seq.num_prefill_tokens_left), default=0
        )
        if longest_prompt:
            # Keep room for the smallest chunk at the prompt's end, so that prefill can finish.
            last_chunk = (min(capacity.min_chunk, longest_prompt), longest_prompt)
            last_chunk_bytes = costs.prefill_bytes([last_chunk])
            prefill_bytes = costs.prefill_bytes(
                (size, seq.num_computed_tokens + size) for seq, size in chunks.items()
            )
            logprobs_bytes = costs.scoring_bytes(
                max((size for seq, size in chunks.items() if seq.needs_prompt_logprobs), default=0)
            )
            encoding_bytes = costs.encoding_bytes(max(seq.largest_image_left for seq in running))
            peak_bytes = max(
                peak_bytes, last_chunk_bytes, prefill_bytes, logprobs_bytes, encoding_bytes
            )
        return peak_bytes + sum(
            capacity.grammar_bytes(seq.request, seq.num_reserved_tokens) for seq in with_grammar
        )
