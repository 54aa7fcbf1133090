"""The bytes that the running sequences need for one step, and the limit on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.sequence import Sequence

Chunks = Mapping[Sequence, int]  # the tokens that a sequence reads, or has checked, in this step


@dataclass(frozen=True)
class StepMemory:
    cache_bytes: int
    working_bytes: int

    @property
    def bytes(self) -> int:
        return self.cache_bytes + self.working_bytes


class MemoryAccountant:
    def __init__(self, room: Capacity, blocks: BlockManager) -> None:
        self.limit_bytes = room.available_bytes  # less while other programs press
        self.closing_grammar_bytes = 0  # of matchers that still work for a sequence that stopped
        self.shared_limit_bytes = (
            room.available_bytes
        )  # for several requests, or one beside the caches
        self._room, self._blocks = room, blocks

    def need(self, running: list[Sequence], chunks: Chunks | None = None) -> StepMemory:
        """With no `chunks`, the least with which every one of them can go on to its next page."""
        chunks, blocks = chunks or {}, self._blocks
        missing = sum(
            blocks.missing_bytes(
                each.block_table, each.num_reserved_tokens, self.chunk(each, chunks)
            )
            for each in running
        )
        working_bytes = self._working_bytes(running, chunks) + self.closing_grammar_bytes
        return StepMemory(blocks.running_bytes + missing, working_bytes)

    def alone_bytes(self, each: Sequence) -> int:
        """What it needs if nothing else runs and nothing is reused."""
        cache = self._room.costs.model_spec.cache_bytes(
            each.num_reserved_tokens, self.chunk(each, {})
        )
        return cache + self._working_bytes([each], {})

    def fits(
        self, running: list[Sequence], chunks: Chunks | None = None, more_cache_bytes: int = 0
    ) -> bool:
        need, cap = self.need(running, chunks), self._room.kv_budget_bytes
        within_cap = cap is None or need.cache_bytes + more_cache_bytes <= cap
        limit = self.shared_limit_bytes if len(running) > 1 else self.limit_bytes
        return within_cap and need.bytes + more_cache_bytes <= limit

    def has_room(self, running: list[Sequence], chunks: Chunks, more_bytes: int) -> bool:
        """Also for `more_bytes` that are not the sequences' caches."""
        more_fits = self.need(running, chunks).bytes + more_bytes <= self.shared_limit_bytes
        return more_fits and self.fits(running, chunks)

    def chunk(self, each: Sequence, chunks: Chunks) -> int:
        """The tokens by which its windows may advance at once."""
        return max(chunks.get(each, 0), self._room.min_chunk if each.num_prefill_tokens_left else 1)

    def _working_bytes(self, running: list[Sequence], chunks: Chunks) -> int:
        costs = self._room.costs
        held = [each for each in running if each.request.grammar]  # all logits are then masked
        rows = [
            (
                min(e.num_reserved_tokens, e.max_length),
                e.request.sampling.is_plain_greedy and not held,
            )
            for e in running
            for _ in range(1 if e.num_prefill_tokens_left else chunks.get(e, 1))
        ]
        working = costs.decode_bytes(rows)
        if longest := max(
            (len(each.tokens) for each in running if each.num_prefill_tokens_left), default=0
        ):
            least = costs.prefill_bytes([(min(self._room.min_chunk, longest), longest)])
            reads = costs.prefill_bytes(
                (n, each.num_computed_tokens + n) for each, n in chunks.items()
            )
            scoring = costs.scoring_bytes(
                max((n for e, n in chunks.items() if e.needs_prompt_logprobs), default=0)
            )
            working = max(working, least, reads, scoring)
        return working + sum(
            self._room.grammar_bytes(e.request, e.num_reserved_tokens) for e in held
        )
