"""The prompt cache: which earlier states to keep. An entry shares its blocks with everyone else."""

from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from launcher.engine.protocol.scheduler_output import BlockTable
from launcher.engine.scheduling.blocks import BlockManager, blocks_of, prefix_of
from launcher.memory.costs import TOKEN_ID_BYTES
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, RECURRENT_STATE, count_pages
from launcher.text.tokens import common_prefix

MAX_ENTRIES = 256  # keeps a look-up short
RECENT_ENTRIES = 4  # these outlast MLX's cached buffers; older ones give way to them
_TRIM_SHARE = 8  # a store may copy what is left of an entry, so it is cut by this part at least
REUSE_STEP_TOKENS = 16


def round_down_to_step(num_tokens: int) -> int:
    return num_tokens - num_tokens % REUSE_STEP_TOKENS


def reusable_length(num_shared_tokens: int, cut_points: Iterable[int]) -> int:
    """Cut a shared prefix back to a whole step, or to one of its owner's `cut_points`.

    If reuse went token by token, its timing, counts and memory would each confirm a guess at the
    next token of another client's prompt. The guesser has no say in where the cut points lie.
    """
    reached = [point for point in cut_points if point <= num_shared_tokens]
    return max([round_down_to_step(num_shared_tokens), *reached])


@dataclass(frozen=True, eq=False)
class CacheEntry:
    tokens: "array[int]"
    block_table: BlockTable
    turn_start: int | None = None  # a request that shares this much is the same chat's next turn
    is_snapshot: bool = False  # taken within a prompt, where many requests may go on
    cache_salt: str = ""  # only requests with the same salt may use it
    cut_points: tuple[int, ...] = ()  # where later prompts are expected to part from it

    def prefix(self, length: int) -> BlockTable | None:
        """A slot is good only for all of its tokens, and a window only while its pages last."""
        if RECURRENT_STATE in self.block_table and length != len(self.tokens):
            return None
        return prefix_of(self.block_table, length)


@dataclass(frozen=True)
class PrefixMatch:
    block_table: BlockTable
    length: int = 0  # the tokens that `table` supplies
    source: CacheEntry | None = None
    shared: int = 0  # the longest prefix in common with anything, usable or not


class PromptCache:
    def __init__(self, blocks: BlockManager, limit_bytes: int, slack_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.entries: dict[CacheEntry, None] = {}  # the first is the next to go
        self.on_insert: Callable[[CacheEntry], None] = lambda entry: (
            None
        )  # even if it is not kept here
        self._blocks, self._slack_bytes = blocks, slack_bytes
        self._tokens = 0

    @property
    def bytes(self) -> int:
        """What it takes beside the running sequences."""
        own = TOKEN_ID_BYTES * self._tokens + self._slack_bytes * len(self.entries)
        return self._blocks.cached_bytes + own

    @property
    def longest(self) -> int:
        return max((len(entry.tokens) for entry in self.entries), default=0)

    def match(
        self, tokens: "array[int]", cache_salt: str, running: Iterable[CacheEntry]
    ) -> PrefixMatch:
        """The longest reusable prefix. One token is always left to feed."""
        best, shared = PrefixMatch(self._blocks.empty), 0
        for entry in [*self.entries, *running] if self.limit_bytes else ():
            if entry.cache_salt != cache_salt:
                continue
            common = min(common_prefix(entry.tokens, tokens), len(tokens) - 1)
            length = reusable_length(common, [*entry.cut_points, len(entry.tokens)])
            shared = max(shared, length)
            if length > best.length and (table := entry.prefix(length)) is not None:
                best = PrefixMatch(table, length, entry)
        return PrefixMatch(best.block_table, best.length, best.source, shared)

    def use(self, match: PrefixMatch) -> None:
        """A sequence that goes on from the end of an answer takes its state over."""
        if (entry := match.source) and entry in self.entries:
            if match.length == len(entry.tokens) and not entry.is_snapshot:
                self._remove(entry)
            else:
                self._touch(entry)

    def evict_blocks(self, blocks: Collection[int]) -> None:
        for entry in list(self.entries):
            if any(block in blocks for block in blocks_of(entry.block_table)):
                self._remove(entry)

    def insert(self, entry: CacheEntry) -> None:
        self.on_insert(entry)
        if (
            not entry.tokens
            or self._blocks.bytes_of(blocks_of(entry.block_table)) > self.limit_bytes
        ):
            return
        same_salt = [old for old in self.entries if old.cache_salt == entry.cache_salt]
        common = {old: common_prefix(old.tokens, entry.tokens) for old in same_salt}
        # A mere prefix of an older entry is kept too, or the cache's size would confirm a guess.
        for old, length in common.items():
            if length == len(old.tokens) and _covers(old, entry, length):
                self._touch(old)
                return
        self.adopt(entry)
        for old, length in common.items():
            if _covers(entry, old, length):
                self._remove(old)
            elif _is_earlier_turn(old, entry, length):
                self.entries = {old: None} | self.entries
            elif length == len(old.tokens):
                self._touch(old)  # it outlasts an answer, which the next turn may edit
        while len(self.entries) > MAX_ENTRIES:
            self._remove(next(iter(self.entries)))

    def evict(self, down_to_bytes: int, spared: int = 0) -> None:
        """Cut the oldest entries short or drop them, except for the last `spared`."""
        while self.bytes > down_to_bytes and len(self.entries) > spared:
            entry = next(iter(self.entries))
            pages = count_pages(len(entry.tokens))
            length = (pages - max(pages // _TRIM_SHARE, 1)) * PAGE_TOKENS
            if (
                length
                and entry.block_table.keys() == {FULL_ATTENTION}
                and (table := entry.prefix(length))
            ):
                shorter = CacheEntry(entry.tokens[:length], table, cache_salt=entry.cache_salt)
                self.adopt(shorter)
                self.entries = {shorter: None} | self.entries
            self._remove(entry)

    def clear(self) -> None:
        for entry in list(self.entries):
            self._remove(entry)

    def adopt(self, entry: CacheEntry) -> None:
        """Take it whatever the limit is, which holds again after the next `evict`."""
        self.entries[entry] = None
        self._tokens += len(entry.tokens)
        self._blocks.retain(blocks_of(entry.block_table), cached=True)

    def _remove(self, entry: CacheEntry) -> None:
        del self.entries[entry]
        self._tokens -= len(entry.tokens)
        self._blocks.release(blocks_of(entry.block_table), cached=True)

    def _touch(self, entry: CacheEntry) -> None:
        self.entries[entry] = self.entries.pop(entry)


def _covers(longer: CacheEntry, shorter: CacheEntry, common: int) -> bool:
    """Whether `longer` supplies all that `shorter` does, and stays as long."""
    whole = common == len(shorter.tokens) and longer.prefix(common) is not None
    return whole and (longer.is_snapshot or not shorter.is_snapshot)


def _is_earlier_turn(old: CacheEntry, new: CacheEntry, common: int) -> bool:
    if old.turn_start is None or new.turn_start is None:
        return False
    return old.turn_start <= common and old.turn_start < new.turn_start
