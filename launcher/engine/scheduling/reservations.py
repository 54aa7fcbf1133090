"""The bytes that a set of running sequences needs for one step."""

from collections.abc import Mapping
from dataclasses import dataclass

from launcher.engine.scheduling.sequence import Sequence
from launcher.planning.costs import Costs

Chunks = Mapping[Sequence, int]  # the tokens that each sequence reads in this step


@dataclass(frozen=True)
class Need:
    cache_bytes: int
    working_bytes: int

    @property
    def bytes(self) -> int:
        return self.cache_bytes + self.working_bytes


@dataclass(frozen=True)
class Reservations:
    costs: Costs
    min_chunk: int

    def cache_bytes(self, sequence: Sequence, chunk: int = 0) -> int:
        """Until its step has run, a sliding cache is as large as its last chunk left it."""
        least = self.min_chunk if sequence.unread else 1
        planned = self.costs.shape.cache_bytes(sequence.capacity, max(chunk, least))
        return max(sequence.held_bytes, planned)

    def need(self, running: list[Sequence], chunks: Chunks | None = None) -> Need:
        """With no `chunks`, the least with which every one of them can go on to its next page."""
        chunks = chunks or {}
        caches = sum(self.cache_bytes(each, chunks.get(each, 0)) for each in running)
        rows = [(each.capacity, each.request.sampling.is_plain_greedy) for each in running]
        decode = self.costs.decode_bytes(rows)
        reads = [(count, each.computed + count) for each, count in chunks.items()]
        if longest := max((len(each.tokens) for each in running if each.unread), default=0):
            least = self.costs.prefill_bytes([(min(self.min_chunk, longest), longest)])
            return Need(caches, max(decode, least, self.costs.prefill_bytes(reads)))
        return Need(caches, decode)


def share_tokens(readers: list[Sequence], tokens: int) -> dict[Sequence, int]:
    """Split a step's tokens evenly; what a short prompt leaves goes to the longer ones."""
    chunks = {}
    for index, reader in enumerate(sorted(readers, key=lambda each: each.next_chunk)):
        chunks[reader] = min(reader.next_chunk, tokens // (len(readers) - index))
        tokens -= chunks[reader]
    return {reader: count for reader, count in chunks.items() if count}
