"""The chained hash that identifies a prefix, and the in-memory index that is built on it.

A page's hash covers its tokens and its parent's hash, so it stands for the whole prefix, as a block
hash does in vLLM. The chain starts from a root and the request's cache salt, so requests with
different salts have no hash in common. `PrefixIndex` and the disk's `BlockIndex` both group pages
by their parent's hash: they follow the chain over the full pages that match, and compare tokens
only within a page.

The disk's file names are made of these hashes. To change them, raise `block_file.VERSION`.
"""

import hashlib
import json
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Generic, Protocol, TypeVar

from launcher.memory.model_spec import PAGE_TOKENS
from launcher.text.tokens import common_prefix


def hash_root(identity: str) -> str:
    """Return the start of the hash chains of the cache that `identity` describes."""
    return _hash(identity.encode())


def hash_page(parent_hash: str, page_tokens: "array[int]") -> str:
    """Return the hash of the prefix that `parent_hash` stands for, followed by `page_tokens`."""
    return _hash(parent_hash.encode() + page_tokens.tobytes())


def chain_pages(
    root_hash: str, cache_salt: str, tokens: "array[int]"
) -> Iterator[tuple[str, "array[int]"]]:
    """Yield the parent hash and the tokens of each page. The last page may be partial."""
    parent_hash = root_hash
    if cache_salt:
        parent_hash = _hash(json.dumps([root_hash, cache_salt]).encode(), purpose=b"cache_salt")
    for start in range(0, len(tokens), PAGE_TOKENS):
        page_tokens = tokens[start : start + PAGE_TOKENS]
        yield parent_hash, page_tokens
        parent_hash = hash_page(parent_hash, page_tokens)


def _hash(data: bytes, purpose: bytes = b"") -> str:
    """Hash `data`. Hashes for different purposes never collide, so no salt can pose as tokens."""
    return hashlib.blake2b(data, digest_size=16, person=purpose).hexdigest()


class Indexable(Protocol):
    """What `PrefixIndex` needs of an entry. Neither value may change while it is indexed."""

    @property
    def tokens(self) -> "array[int]": ...

    @property
    def cache_salt(self) -> str: ...


Entry = TypeVar("Entry", bound=Indexable)

_MEMORY_ROOT = hash_root("memory")


class PrefixIndex(Generic[Entry]):
    """Finds the entries that share a prefix with a prompt. It keeps no copy of their tokens."""

    def __init__(self) -> None:
        # For each prefix hash: the entries that continue the prefix, sorted by their next page.
        self._continuations: dict[str, list[Entry]] = {}

    def add(self, entry: Entry) -> None:
        pages = chain_pages(_MEMORY_ROOT, entry.cache_salt, entry.tokens)
        for page_number, (parent_hash, _) in enumerate(pages):
            entries = self._continuations.setdefault(parent_hash, [])
            insort(entries, entry, key=_token_slice(page_number * PAGE_TOKENS, PAGE_TOKENS))

    def remove(self, entry: Entry) -> None:
        for parent_hash, _ in chain_pages(_MEMORY_ROOT, entry.cache_salt, entry.tokens):
            entries = self._continuations[parent_hash]
            entries.remove(entry)
            if not entries:
                del self._continuations[parent_hash]

    def find(self, tokens: "array[int]", cache_salt: str) -> Iterator[tuple[Entry, int]]:
        """Yield each entry that shares a prefix with `tokens`, and that prefix's length.

        The longest prefixes come first, and a caller that stops early does not pay for the rest.
        The index must not change during the iteration.
        """
        pages = chain_pages(_MEMORY_ROOT, cache_salt, tokens)
        reached_pages = list(takewhile(lambda page: page[0] in self._continuations, pages))
        seen: set[Entry] = set()
        for page_number in reversed(range(len(reached_pages))):
            parent_hash, page_tokens = reached_pages[page_number]
            entries = self._continuations[parent_hash]
            if len(entries) == len(seen):  # every one of them also matches this whole page
                continue
            start = page_number * PAGE_TOKENS
            for entry, num_common in _rank_by_page(entries, start, page_tokens):
                if start + num_common == 0:
                    return
                if entry not in seen:
                    seen.add(entry)
                    yield entry, start + num_common


def _rank_by_page(
    entries: list[Entry], start: int, page_tokens: "array[int]"
) -> Iterator[tuple[Entry, int]]:
    """Yield each entry with the number of leading `page_tokens` that it has at `start`, most first.

    `entries` is sorted by that page, so those with at least N tokens in common form one range.
    The range starts empty, where `page_tokens` would be inserted, and widens as N falls.
    """
    page_of = _token_slice(start, PAGE_TOKENS)
    low = high = bisect_left(entries, page_tokens, key=page_of)
    while high - low < len(entries):
        neighbours = entries[max(low - 1, 0) : low] + entries[high : high + 1]
        num_common = max(common_prefix(page_of(entry), page_tokens) for entry in neighbours)
        prefix = page_tokens[:num_common]
        prefix_of = _token_slice(start, num_common)
        new_low = bisect_left(entries, prefix, hi=low, key=prefix_of)
        new_high = bisect_right(entries, prefix, lo=high, key=prefix_of)
        for entry in entries[new_low:low] + entries[high:new_high]:
            yield entry, num_common
        low = new_low
        high = new_high


def _token_slice(start: int, length: int) -> Callable[[Indexable], "array[int]"]:
    """Return a sort key that takes up to `length` of an entry's tokens, from `start` on."""
    return lambda entry: entry.tokens[start : start + length]
