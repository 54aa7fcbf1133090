"""Naming each block's file for the tokens that made it, so that the folder needs no index.

A subfolder is named by a hash of the model's identity, the request's cache salt and all tokens
before a page. It holds the ways in which that page went on. So histories share the files of the
pages that they share.
"""

import hashlib
import json
import logging
from array import array
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from io import BufferedReader
from itertools import islice, takewhile
from typing import NamedTuple, TypeVar

import numpy as np

from launcher.engine.scheduling.kv_offload import block_file
from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
from launcher.engine.scheduling.kv_offload.hints import add_hint, hinted_pages
from launcher.engine.scheduling.prompt_cache import reusable_length
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, RECURRENT_STATE, KVCacheGroup
from launcher.text.tokens import common_prefix

_MARK_TOKENS = 8
MAX_LISTED_FILES = 512  # a subfolder with more is searched by name, which takes a constant time
_NEAREST = 3  # files on each side of a page's own name are opened, to see where they part from it

T = TypeVar("T")
log = logging.getLogger("launcher")


@dataclass(frozen=True)
class PageKey:
    """Up to a page of tokens, after all those that `parent` stands for."""

    parent: str
    tokens: "array[int]"

    @cached_property
    def digest(self) -> str:
        return _hash(self.parent.encode() + self.tokens.tobytes())

    @cached_property
    def stem(self) -> str:
        """It starts with running sums, so that pages which begin alike have names that do."""
        marks = np.cumsum(self.tokens, dtype=np.uint8)[_MARK_TOKENS - 1 :: _MARK_TOKENS]
        return f"{self.parent}/{marks.tobytes().hex()}-{self.digest}-{len(self.tokens)}"


class BlockKey(NamedTuple):
    """One block of a prefix."""

    pool: KVCacheGroup
    number: int  # of its page; a slot has that of the last
    page: PageKey

    @property
    def name(self) -> str:
        return self.page.stem + _suffix(self.pool)

    @property
    def position(self) -> int:
        """In its pool's part of a block table."""
        return self.number if self.pool.paged else 0


class DiskMatch(NamedTuple):
    length: int
    places: list[BlockKey]


class BlockIndex:
    def __init__(self, folder: CacheFolder, identity: str, pools: Collection[KVCacheGroup]) -> None:
        self.folder, self._pools = folder, list(pools)
        self._root = _hash(f"{block_file.VERSION} {identity}".encode())

    def places(self, tokens: "array[int]", cache_salt: str) -> list[BlockKey]:
        """The blocks that a sequence needs to go on from these tokens, first page first."""
        return self._places(self._pages(tokens, cache_salt), len(tokens))

    def find(self, tokens: "array[int]", cache_salt: str, least: int) -> DiskMatch | None:
        """The longest prefix, of `least` tokens or more, for which every file is there."""
        if not self.folder.is_ours():
            return None
        pages, has = self._pages(tokens, cache_salt), self.folder.has
        if FULL_ATTENTION in self._pools:
            whole = takewhile(lambda page: has(page.stem + _suffix(FULL_ATTENTION)), pages)
            pages = pages[: len(list(whole)) + 1]
        for number in reversed(range((least - 1) // PAGE_TOKENS, len(pages))):
            for shared, ending in sorted(self._endings(pages[number]), key=lambda pair: -pair[0]):
                length = number * PAGE_TOKENS + reusable_length(shared, [len(ending.tokens)])
                if length >= least and length > number * PAGE_TOKENS:
                    places = self._places([*pages[:number], ending], length)
                    if all(has(place.name) for place in reversed(places)):
                        return DiskMatch(length, places)
        return None

    def read(self, place: BlockKey, block_bytes: int) -> SavedBlock | None:
        return self._open(place.name, lambda f: block_file.read_block(f, place.name, block_bytes))

    def write(self, place: BlockKey, saved: SavedBlock, spared: Collection[str]) -> int:
        """Returns the bytes written, which are none if the limit leaves no room."""
        parts = block_file.encode(place.name, place.page.tokens, saved)
        if not self.folder.write(place.name, parts, spared):
            return 0
        if self._pools == [FULL_ATTENTION]:  # such a page serves for all that it begins with
            earlier = self._beginnings(place.page, self._listing(place.page.parent))
            self.folder.remove(p.stem + _suffix(FULL_ATTENTION) for p in earlier if p != place.page)
        if RECURRENT_STATE not in self._pools and place.pool == self._pools[0]:
            add_hint(self.folder, place.page.parent, place.page.tokens, place.name, spared)
        return sum(map(len, parts))

    def forget(self, tokens: "array[int]", cache_salt: str) -> None:
        """Remove all that a prompt of these tokens could be given."""
        for page in self._pages(tokens, cache_salt):
            endings = [ending for _, ending in self._endings(page)]
            self.folder.remove(e.stem + _suffix(pool) for e in endings for pool in self._pools)

    def _pages(self, tokens: "array[int]", cache_salt: str) -> list[PageKey]:
        pages = []
        parent = self._root
        if cache_salt:
            parent = _hash(json.dumps([parent, cache_salt]).encode(), purpose=b"cache_salt")
        for start in range(0, len(tokens), PAGE_TOKENS):
            pages.append(PageKey(parent, tokens[start : start + PAGE_TOKENS]))
            parent = pages[-1].digest
        return pages

    def _places(self, pages: Sequence[PageKey], length: int) -> list[BlockKey]:
        last = len(pages) - 1
        unneeded = {p: p.passed_pages(length) if p.paged else range(last) for p in self._pools}
        return [
            BlockKey(pool, number, page)
            for number, page in enumerate(pages)
            for pool in self._pools
            if number not in unneeded[pool]
        ]

    def _endings(self, page: PageKey) -> Iterator[tuple[int, PageKey]]:
        """Stored pages that can stand for the start of this one, with the tokens that they give."""
        names = self._listing(page.parent)
        yield from ((len(each.tokens), each) for each in self._beginnings(page, names))
        if RECURRENT_STATE in self._pools:  # a slot is good only for all of its tokens
            return
        if names is None:
            similar = hinted_pages(self.folder, page.parent, page.tokens)
        else:
            at = bisect(names, page.stem)
            similar = names[max(at - _NEAREST, 0) : at + _NEAREST]
        for name in similar:
            stored = self._open(name, partial(_read_page, name))
            if stored and (shared := common_prefix(stored.tokens, page.tokens)):
                yield shared, stored

    def _listing(self, subfolder: str) -> list[str] | None:
        """Return the sorted names of the first pool's files, or None if there are too many."""
        names = list(islice(self.folder.names_in(subfolder), MAX_LISTED_FILES + 1))
        if len(names) > MAX_LISTED_FILES:
            return None
        return sorted(name for name in names if name.endswith(_suffix(self._pools[0])))

    def _open(self, name: str, read: Callable[[BufferedReader], T]) -> T | None:
        """A file that cannot be read is removed, so that it is written again."""
        try:
            with open(self.folder.root / name, "rb") as file:
                return read(file)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("A file of the prompt cache is dropped: %s.", error)
            self.folder.remove([name])
            return None

    def _beginnings(self, page: PageKey, names: Sequence[str] | None) -> list[PageKey]:
        """Return the stored pages with which this one begins. Without `names`, try each length."""
        if names is None:
            suffix = _suffix(self._pools[0])
            prefixes = (PageKey(page.parent, page.tokens[: n + 1]) for n in range(len(page.tokens)))
            return [prefix for prefix in prefixes if self.folder.has(prefix.stem + suffix)]
        stems = {name.rpartition(".")[0] for name in names}
        counts = {stem.rpartition("-")[2] for stem in stems}
        lengths = [n for n in range(1, len(page.tokens) + 1) if str(n) in counts]
        starts = (PageKey(page.parent, page.tokens[:length]) for length in lengths)
        return [start for start in starts if start.stem in stems]


def _read_page(name: str, file: BufferedReader) -> PageKey:
    page = PageKey(name.partition("/")[0], block_file.read_tokens(file))
    if page.stem != name.rpartition(".")[0]:
        raise block_file.DamagedFile("its tokens are not those of its name")
    return page


def _hash(data: bytes, purpose: bytes = b"") -> str:
    """Hash `data`. Hashes for different purposes never collide, so no salt can pose as tokens."""
    return hashlib.blake2b(data, digest_size=16, person=purpose).hexdigest()


def _suffix(pool: KVCacheGroup) -> str:
    if not pool.paged:
        return ".slot"
    return f".window{pool.window}+{pool.keep}" if pool.window else ".page"
