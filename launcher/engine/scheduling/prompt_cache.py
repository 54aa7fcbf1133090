"""The prompt cache in memory: which prefixes to keep, reuse and evict.

An entry holds references to blocks, which it shares with running sequences and other entries.
"""

from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from launcher.engine.protocol.scheduler_output import BlockTable
from launcher.engine.scheduling.blocks import BlockManager, blocks_of, prefix_of
from launcher.engine.scheduling.prefix_index import PrefixIndex
from launcher.memory.costs import TOKEN_ID_BYTES
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, RECURRENT_STATE, count_pages
from launcher.text.tokens import common_prefix

MAX_ENTRIES = 256  # bounds the work of a lookup or an insertion
RECENT_ENTRIES = 4  # these are evicted after MLX's cached buffers, and older entries before them
REUSE_STEP_TOKENS = 16
# Eviction trims at least 1/8 of an entry at a time, because a store may copy the part that is left.
_TRIM_DIVISOR = 8


def round_down_to_step(num_tokens: int) -> int:
    return num_tokens - num_tokens % REUSE_STEP_TOKENS


def reusable_length(num_shared_tokens: int, cut_points: Iterable[int]) -> int:
    """Cut a shared prefix back to a multiple of 16 tokens, or to one of its owner's `cut_points`.

    If reuse went token by token, its timing, counts and memory would each confirm a guess at the
    next token of another client's prompt. The guesser has no say in where the cut points lie.
    """
    reached = [point for point in cut_points if point <= num_shared_tokens]
    return max([round_down_to_step(num_shared_tokens), *reached])


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """A run of tokens, and the blocks that hold the model's state after them."""

    tokens: "array[int]"
    block_table: BlockTable
    turn_start: int | None = None  # a request that shares this many tokens continues the same chat
    is_snapshot: bool = False  # taken inside a prompt, at a point that many requests may share
    cache_salt: str = ""  # only requests with the same salt may use the entry
    cut_points: tuple[int, ...] = ()  # lengths at which later prompts are expected to diverge

    def prefix(self, length: int) -> BlockTable | None:
        """Return the blocks for resuming after `length` tokens, or None if the entry lacks them.

        Recurrent state is valid only at the entry's full length. A sliding window needs pages that
        may have been freed.
        """
        if RECURRENT_STATE in self.block_table and length != len(self.tokens):
            return None
        return prefix_of(self.block_table, length)

    def reusable_length(self, num_common_tokens: int) -> int:
        """Return how much of a common prefix another request may reuse."""
        return reusable_length(num_common_tokens, [*self.cut_points, len(self.tokens)])


@dataclass(frozen=True)
class PrefixMatch:
    """The result of a lookup. A miss has an empty block table and a length of 0."""

    block_table: BlockTable
    length: int = 0  # the number of tokens that `block_table` holds
    source: CacheEntry | None = None
    num_shared_tokens: int = 0  # the longest match, even if its blocks are no longer there


class PromptCache:
    """Keeps the state of earlier sequences for prefix reuse, and evicts the least recently used."""

    def __init__(self, blocks: BlockManager, limit_bytes: int, slack_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.entries: dict[CacheEntry, None] = {}  # an ordered set: the first is evicted first
        # Called with every entry that is passed to `insert`, even one that is not kept.
        self.on_insert: Callable[[CacheEntry], None] = lambda entry: None
        self._index: PrefixIndex[CacheEntry] = PrefixIndex()
        self._blocks = blocks
        self._slack_bytes = slack_bytes
        self._num_tokens = 0

    @property
    def bytes(self) -> int:
        """The cache's memory, without the blocks that running sequences also use."""
        overhead_bytes = TOKEN_ID_BYTES * self._num_tokens + self._slack_bytes * len(self.entries)
        return self._blocks.cached_bytes + overhead_bytes

    @property
    def max_entry_length(self) -> int:
        return max((len(entry.tokens) for entry in self.entries), default=0)

    def match(
        self, tokens: "array[int]", cache_salt: str, unindexed: Iterable[CacheEntry]
    ) -> PrefixMatch:
        """Find the longest reusable prefix of `tokens`. The last token is always left to compute.

        `unindexed` holds short-lived entries outside the cache: those of running sequences and of
        pending disk writes. They are compared directly. In a tie the cache wins, and within the
        cache the entry that is next to be evicted.
        """
        best = PrefixMatch(self._blocks.empty)
        if not self.limit_bytes:
            return best
        reusable_tokens = tokens[:-1]
        candidates = self._find_candidates(reusable_tokens, cache_salt)
        for entry in unindexed:
            if entry.cache_salt == cache_salt:
                num_common = common_prefix(entry.tokens, reusable_tokens)
                candidates.append((entry, entry.reusable_length(num_common)))
        for entry, length in candidates:
            if length > best.length and (block_table := entry.prefix(length)) is not None:
                best = PrefixMatch(block_table, length, entry)
        num_shared_tokens = max((length for _, length in candidates), default=0)
        return PrefixMatch(best.block_table, best.length, best.source, num_shared_tokens)

    def record_hit(self, match: PrefixMatch) -> None:
        """Mark the matched entry as recently used, or remove it if the sequence takes it over.

        A sequence takes over an entry when it continues from the very end of a completion.
        """
        entry = match.source
        if entry and entry in self.entries:
            if match.length == len(entry.tokens) and not entry.is_snapshot:
                self._remove(entry)
            else:
                self._touch(entry)

    def evict_blocks(self, blocks: Collection[int]) -> None:
        """Remove every entry that refers to one of `blocks`."""
        for entry in list(self.entries):
            if any(block in blocks for block in blocks_of(entry.block_table)):
                self._remove(entry)

    def insert(self, entry: CacheEntry) -> None:
        """Add `entry` unless it is too large or a duplicate, and remove the entries it replaces."""
        self.on_insert(entry)
        if not entry.tokens:
            return
        if self._blocks.bytes_of(blocks_of(entry.block_table)) > self.limit_bytes:
            return
        common_lengths = dict(self._index.find(entry.tokens, entry.cache_salt))
        related = self._in_eviction_order(common_lengths)
        # A strict prefix of an older entry is still added. If it were not, the cache's size would
        # confirm a guess at another client's prompt.
        for old, num_common in related:
            if num_common == len(old.tokens) and _covers(old, entry, num_common):
                self._touch(old)
                return
        self.adopt(entry)
        for old, num_common in related:
            if _covers(entry, old, num_common):
                self._remove(old)
            elif _is_earlier_turn(old, entry, num_common):
                self._demote(old)
            elif num_common == len(old.tokens):
                self._touch(old)  # keep it longer than the completion, which the next turn may edit
        while len(self.entries) > MAX_ENTRIES:
            self._remove(next(iter(self.entries)))

    def evict(self, down_to_bytes: int, num_spared: int = 0) -> None:
        """Trim or remove the oldest entries until the cache fits. The newest `num_spared` stay.

        Only an entry that has nothing but full-attention pages can be trimmed.
        """
        while self.bytes > down_to_bytes and len(self.entries) > num_spared:
            entry = next(iter(self.entries))
            num_pages = count_pages(len(entry.tokens))
            length = (num_pages - max(num_pages // _TRIM_DIVISOR, 1)) * PAGE_TOKENS
            can_trim = length > 0 and entry.block_table.keys() == {FULL_ATTENTION}
            if can_trim and (block_table := entry.prefix(length)):
                shorter = CacheEntry(
                    entry.tokens[:length], block_table, cache_salt=entry.cache_salt
                )
                self.adopt(shorter)
                self._demote(shorter)
            self._remove(entry)

    def clear(self) -> None:
        for entry in list(self.entries):
            self._remove(entry)

    def adopt(self, entry: CacheEntry) -> None:
        """Add `entry` regardless of the limit, which the next `evict` enforces again."""
        self.entries[entry] = None
        self._index.add(entry)
        self._num_tokens += len(entry.tokens)
        self._blocks.retain(blocks_of(entry.block_table), cached=True)

    def _find_candidates(
        self, tokens: "array[int]", cache_salt: str
    ) -> list[tuple[CacheEntry, int]]:
        """Return the entries that may be the best match for `tokens`, with their reusable lengths.

        The entry with the longest common prefix is not always the best: it may lack the blocks to
        resume there, or another entry may have a later cut point.
        """
        lengths: dict[CacheEntry, int] = {}
        best_length = 0
        for entry, num_common in self._index.find(tokens, cache_salt):
            if num_common < best_length:
                break
            length = entry.reusable_length(num_common)
            lengths[entry] = length
            if length > best_length and entry.prefix(length) is not None:
                best_length = length
        return self._in_eviction_order(lengths)

    def _in_eviction_order(self, lengths: dict[CacheEntry, int]) -> list[tuple[CacheEntry, int]]:
        return [(entry, lengths[entry]) for entry in self.entries if entry in lengths]

    def _remove(self, entry: CacheEntry) -> None:
        del self.entries[entry]
        self._index.remove(entry)
        self._num_tokens -= len(entry.tokens)
        self._blocks.release(blocks_of(entry.block_table), cached=True)

    def _touch(self, entry: CacheEntry) -> None:
        """Make `entry` the last to be evicted."""
        self.entries[entry] = self.entries.pop(entry)

    def _demote(self, entry: CacheEntry) -> None:
        """Make `entry` the first to be evicted."""
        self.entries = {entry: None} | self.entries


def _covers(longer: CacheEntry, shorter: CacheEntry, num_common: int) -> bool:
    """Return whether `longer` makes `shorter` redundant.

    Only a snapshot can replace a snapshot, because any other entry may be removed by its first hit.
    """
    can_resume = num_common == len(shorter.tokens) and longer.prefix(num_common) is not None
    return can_resume and (longer.is_snapshot or not shorter.is_snapshot)


def _is_earlier_turn(old: CacheEntry, new: CacheEntry, num_common: int) -> bool:
    """Return whether `old` comes from an earlier turn of the chat that `new` belongs to."""
    if old.turn_start is None or new.turn_start is None:
        return False
    return old.turn_start <= num_common and old.turn_start < new.turn_start
