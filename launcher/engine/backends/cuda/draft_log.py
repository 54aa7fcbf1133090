"""Keep draft tokens out of recurrent state until they are accepted.

A pass that verifies draft tokens leaves each slot at the sequence's last sure token, and writes
what the draft tokens would add to it into a log. The sequence's next pass applies the accepted
entries as it loads the state. So the state is read and written once in a step, as in plain
decoding, and an entry is about a sixtieth of its size.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.block_pool import AddressedArray, with_addresses


class Entries(NamedTuple):
    """Consecutive entries of the log, one for each of a sequence's draft tokens."""

    address: int = 0
    num_tokens: int = 0


class DraftLog:
    """Tracks the entries that have yet to be applied to each slot.

    Two buffers take turns, since a pass reads the entries of the last pass while it writes its own.
    """

    def __init__(self, entry_bytes: int) -> None:
        self.entry_bytes = entry_bytes  # for one token, over all layers
        self.pending: dict[int, Entries] = {}  # by slot
        self._buffers: list[AddressedArray | None] = [None, None]

    def commit(self, num_accepted: Mapping[int, int]) -> None:
        """Drop the entries of each slot's rejected tokens."""
        for slot, num_tokens in num_accepted.items():
            entries = self.pending.pop(slot)
            if num_tokens:
                self.pending[slot] = entries._replace(num_tokens=num_tokens)

    def take(self, slots: Collection[int]) -> dict[int, Entries]:
        """Remove and return the pending entries of those slots that have some."""
        return {slot: self.pending.pop(slot) for slot in slots if slot in self.pending}

    def allocate(self, num_draft_tokens: Mapping[int, int]) -> None:
        """Make room for each slot's entries of the next pass. No older entry may be pending."""
        assert not self.pending
        self._buffers.reverse()
        counts = list(num_draft_tokens.values())
        num_bytes = sum(counts) * self.entry_bytes
        buffer = self._buffers[0]
        if not buffer or buffer.array.nbytes < num_bytes:
            buffer = self._buffers[0] = None  # freed before its replacement is allocated
            (buffer,) = with_addresses([mx.zeros(num_bytes // 4, mx.uint32)])
            self._buffers[0] = buffer
        self.pending = dict(zip(num_draft_tokens, self._divide(buffer, counts), strict=True))

    def _divide(self, buffer: AddressedArray, counts: Sequence[int]) -> Iterator[Entries]:
        address = buffer.address
        for count in counts:
            yield Entries(address, count)
            address += count * self.entry_bytes
