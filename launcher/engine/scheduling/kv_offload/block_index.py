"""Finding prefixes on disk. A block's file is named for its tokens, so no index file is needed.

Each subfolder is named by a prefix hash (see `prefix_index`), which covers the model's identity,
the request's cache salt and all tokens before a page. The subfolder holds every stored page that
continues this prefix. Sequences with a common prefix therefore share the files of its pages.
"""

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
from launcher.engine.scheduling.prefix_index import chain_pages, hash_page, hash_root
from launcher.engine.scheduling.prompt_cache import reusable_length
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, RECURRENT_STATE, KVCacheGroup
from launcher.text.tokens import common_prefix

MAX_LISTED_FILES = 512  # a larger subfolder is probed by file name, which takes constant time
_TOKENS_PER_SUM = 8  # a file's name has one byte of running sum for this many tokens
_NUM_NEIGHBOURS = 3  # files to open on each side of a page's name, in search of a partial match

T = TypeVar("T")
log = logging.getLogger("launcher")


@dataclass(frozen=True)
class PageKey:
    """Identifies up to one page of tokens, and the prefix before them."""

    parent_hash: str
    tokens: "array[int]"

    @cached_property
    def stem(self) -> str:
        """The name of the page's files without their suffix: `parent/sums-hash-length`.

        Running sums of the tokens come first, so that pages with a common start sort together.
        """
        sums = np.cumsum(self.tokens, dtype=np.uint8)[_TOKENS_PER_SUM - 1 :: _TOKENS_PER_SUM]
        page_hash = hash_page(self.parent_hash, self.tokens)
        return f"{self.parent_hash}/{sums.tobytes().hex()}-{page_hash}-{len(self.tokens)}"

    def file_name(self, kv_group: KVCacheGroup) -> str:
        return self.stem + _suffix(kv_group)


class BlockKey(NamedTuple):
    """Identifies one block of a prefix: a page of one KV cache group, or a slot."""

    kv_group: KVCacheGroup
    page_number: int  # a slot is filed under the prefix's last page
    page: PageKey

    @property
    def name(self) -> str:
        return self.page.file_name(self.kv_group)

    @property
    def table_index(self) -> int:
        """The block's index in `block_table[kv_group]`."""
        return self.page_number if self.kv_group.paged else 0


class DiskMatch(NamedTuple):
    """A prefix of `length` tokens, all of whose blocks are on disk."""

    length: int
    block_keys: list[BlockKey]


class BlockIndex:
    """Finds, reads and writes the block files of one model in a `CacheFolder`."""

    def __init__(
        self, folder: CacheFolder, identity: str, kv_groups: Collection[KVCacheGroup]
    ) -> None:
        self.folder = folder
        self._kv_groups = list(kv_groups)
        self._root_hash = hash_root(f"{block_file.VERSION} {identity}")

    def block_keys(self, tokens: "array[int]", cache_salt: str) -> list[BlockKey]:
        """Return the blocks that a sequence needs to resume after `tokens`, first page first."""
        return self._block_keys(self._pages(tokens, cache_salt), len(tokens))

    def find(self, tokens: "array[int]", cache_salt: str, min_length: int) -> DiskMatch | None:
        """Find the longest prefix, of at least `min_length` tokens, whose files all exist."""
        if not self.folder.is_ours():
            return None
        pages = self._pages(tokens, cache_salt)
        exists = self.folder.has
        if FULL_ATTENTION in self._kv_groups:  # no match goes beyond the first missing page
            stored_pages = takewhile(lambda page: exists(page.file_name(FULL_ATTENTION)), pages)
            pages = pages[: len(list(stored_pages)) + 1]
        for page_number in reversed(range((min_length - 1) // PAGE_TOKENS, len(pages))):
            start = page_number * PAGE_TOKENS
            matches = sorted(self._page_matches(pages[page_number]), key=lambda pair: -pair[0])
            for num_common, last_page in matches:
                length = start + reusable_length(num_common, [len(last_page.tokens)])
                if length >= min_length and length > start:
                    block_keys = self._block_keys([*pages[:page_number], last_page], length)
                    if all(exists(key.name) for key in reversed(block_keys)):
                        return DiskMatch(length, block_keys)
        return None

    def read(self, key: BlockKey, buffer: memoryview) -> SavedBlock | None:
        """Read a block into `buffer`, or return None if its file is missing or damaged."""
        return self._read_file(key.name, lambda file: block_file.read_block(file, key.name, buffer))

    def write(self, key: BlockKey, saved: SavedBlock, spared: Collection[str]) -> int:
        """Write a block and return its size, or 0 if it does not fit beside the `spared` files."""
        page = key.page
        parts = block_file.encode(key.name, page.tokens, saved)
        if not self.folder.write(key.name, parts, spared):
            return 0
        if self._kv_groups == [FULL_ATTENTION]:  # such a page replaces its shorter versions
            prefixes = self._stored_prefixes(page, self._list_subfolder(page.parent_hash))
            self.folder.remove(
                prefix.file_name(FULL_ATTENTION) for prefix in prefixes if prefix != page
            )
        if RECURRENT_STATE not in self._kv_groups and key.kv_group == self._kv_groups[0]:
            add_hint(self.folder, page.parent_hash, page.tokens, key.name, spared)
        return sum(map(len, parts))

    def forget(self, tokens: "array[int]", cache_salt: str) -> None:
        """Remove every file that a prompt of these tokens could reuse."""
        for page in self._pages(tokens, cache_salt):
            matches = [stored for _, stored in self._page_matches(page)]
            self.folder.remove(
                stored.file_name(kv_group) for stored in matches for kv_group in self._kv_groups
            )

    def _pages(self, tokens: "array[int]", cache_salt: str) -> list[PageKey]:
        pages = chain_pages(self._root_hash, cache_salt, tokens)
        return [PageKey(parent_hash, page_tokens) for parent_hash, page_tokens in pages]

    def _block_keys(self, pages: Sequence[PageKey], length: int) -> list[BlockKey]:
        """Return the blocks of `pages` that are needed to resume after `length` tokens.

        A sliding window needs no page that it has passed. Recurrent state needs only the last slot.
        """
        unneeded_pages = {
            kv_group: kv_group.passed_pages(length) if kv_group.paged else range(len(pages) - 1)
            for kv_group in self._kv_groups
        }
        return [
            BlockKey(kv_group, page_number, page)
            for page_number, page in enumerate(pages)
            for kv_group in self._kv_groups
            if page_number not in unneeded_pages[kv_group]
        ]

    def _page_matches(self, page: PageKey) -> Iterator[tuple[int, PageKey]]:
        """Yield stored pages that begin like `page`, as (number of common tokens, stored page)."""
        names = self._list_subfolder(page.parent_hash)
        yield from ((len(prefix.tokens), prefix) for prefix in self._stored_prefixes(page, names))
        if RECURRENT_STATE in self._kv_groups:  # recurrent state cannot serve a partial match
            return
        if names is None:
            similar_names = hinted_pages(self.folder, page.parent_hash, page.tokens)
        else:
            index = bisect(names, page.stem)
            similar_names = names[max(index - _NUM_NEIGHBOURS, 0) : index + _NUM_NEIGHBOURS]
        for name in similar_names:
            stored = self._read_file(name, partial(_read_page_key, name))
            if stored and (num_common := common_prefix(stored.tokens, page.tokens)):
                yield num_common, stored

    def _list_subfolder(self, subfolder: str) -> list[str] | None:
        """Return the sorted file names of the first KV cache group; None if there are too many."""
        names = list(islice(self.folder.names_in(subfolder), MAX_LISTED_FILES + 1))
        if len(names) > MAX_LISTED_FILES:
            return None
        return sorted(name for name in names if name.endswith(_suffix(self._kv_groups[0])))

    def _read_file(self, name: str, read: Callable[[BufferedReader], T]) -> T | None:
        """Return `read(file)`, or None. An unreadable file is removed, to be written again."""
        try:
            with open(self.folder.root / name, "rb") as file:
                return read(file)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("A file of the prompt cache is dropped: %s.", error)
            self.folder.remove([name])
            return None

    def _stored_prefixes(self, page: PageKey, names: Sequence[str] | None) -> list[PageKey]:
        """Return the stored pages whose tokens are a prefix of `page`, or all of it.

        `names` lists the subfolder. Without it, the file of every possible length is probed.
        """
        lengths = range(1, len(page.tokens) + 1)
        if names is None:
            first_group = self._kv_groups[0]
            prefixes = (PageKey(page.parent_hash, page.tokens[:length]) for length in lengths)
            return [prefix for prefix in prefixes if self.folder.has(prefix.file_name(first_group))]
        stems = {name.rpartition(".")[0] for name in names}
        stored_lengths = {stem.rpartition("-")[2] for stem in stems}
        prefixes = (
            PageKey(page.parent_hash, page.tokens[:length])
            for length in lengths
            if str(length) in stored_lengths
        )
        return [prefix for prefix in prefixes if prefix.stem in stems]


def _read_page_key(name: str, file: BufferedReader) -> PageKey:
    """Read the tokens of a block file, and check them against the hash in its name."""
    page = PageKey(name.partition("/")[0], block_file.read_tokens(file))
    if page.stem != name.rpartition(".")[0]:
        raise block_file.DamagedFile("its tokens are not those of its name")
    return page


def _suffix(kv_group: KVCacheGroup) -> str:
    if not kv_group.paged:
        return ".slot"
    return f".window{kv_group.window}+{kv_group.keep}" if kv_group.window else ".page"
