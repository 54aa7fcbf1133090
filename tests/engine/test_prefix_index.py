"""The prompt cache's index of prefixes, against a reference that compares every entry."""

from array import array
from random import Random

import pytest

from launcher.engine.scheduling import prefix_index, prompt_cache
from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
from launcher.engine.scheduling.prefix_index import PrefixIndex
from launcher.engine.scheduling.prompt_cache import (
    CacheEntry,
    PrefixMatch,
    PromptCache,
    reusable_length,
)
from launcher.memory.model_spec import FULL_ATTENTION, ModelSpec
from launcher.settings.sizes import GIB, MIB
from launcher.text.tokens import common_prefix
from tests.support.simulation import CACHES

SALTS = ["", "", "", "alice"]
EDGES = [0, 1, 15, 16, 17, 255, 256, 257, 512, 513]  # around reuse steps and pages


class ScanningIndex:
    """A `PrefixIndex` that reports every entry with the salt, even one with nothing in common."""

    def __init__(self):
        self.entries = []
        self.add = self.entries.append
        self.remove = self.entries.remove

    def find(self, tokens, cache_salt):
        same_salt = [entry for entry in self.entries if entry.cache_salt == cache_salt]
        return [(entry, common_prefix(entry.tokens, tokens)) for entry in same_salt]


def match_by_scan(entries, tokens, cache_salt, empty_table):
    best = PrefixMatch(empty_table)
    num_shared_tokens = 0
    for entry in entries:
        if entry.cache_salt != cache_salt:
            continue
        num_common = min(common_prefix(entry.tokens, tokens), len(tokens) - 1)
        length = reusable_length(num_common, [*entry.cut_points, len(entry.tokens)])
        num_shared_tokens = max(num_shared_tokens, length)
        if length > best.length and (block_table := entry.prefix(length)) is not None:
            best = PrefixMatch(block_table, length, entry)
    return PrefixMatch(best.block_table, best.length, best.source, num_shared_tokens)


def random_length(random):
    return random.choice([*EDGES, random.randrange(40), *random.sample(range(900), 4)])


def branch(random, entries):
    """Return a prefix of an entry's tokens, followed by random ones."""
    tokens = random.choice(entries).tokens if entries else array("i")
    tokens = tokens[: random.choice([len(tokens), random_length(random), random_length(random)])]
    num_new = max(random_length(random) - len(tokens), random.choice([0, 1, 20]), not tokens)
    return tokens + array("i", random.choices([1, 2, 256, 70_000], k=num_new))


def random_entry(random, blocks, entries):
    tokens = branch(random, entries)
    cut_points = tuple(random_length(random) for _ in range(3))
    return CacheEntry(
        tokens,
        blocks.make_prefix(blocks.empty, len(tokens)),
        turn_start=random.choice([None, 1 + random.randrange(len(tokens))]),
        is_snapshot=random.random() < 0.5,
        cache_salt=random.choice(SALTS),
        cut_points=cut_points,
    )


def new_cache(family):
    model_spec = ModelSpec("synthetic", "", "float32", 0, "", CACHES[family], 9000, 99, 1, 1, 0)
    blocks = BlockManager(model_spec)
    return PromptCache(blocks, GIB, 0), blocks


def contents(cache):
    return [(entry.tokens, entry.cache_salt, entry.block_table) for entry in cache.entries]


@pytest.mark.parametrize("seed", range(3))
def test_the_index_finds_every_common_prefix_longest_first(seed):
    random = Random(seed)
    index = PrefixIndex()
    reference = ScanningIndex()
    for _ in range(200):
        entry = CacheEntry(branch(random, reference.entries), {}, cache_salt=random.choice(SALTS))
        index.add(entry)
        reference.add(entry)
        if random.random() < 0.6:
            entry = random.choice(reference.entries)
            index.remove(entry)
            reference.remove(entry)
        query = (branch(random, reference.entries), random.choice(SALTS))
        matches = list(index.find(*query))
        expected = {entry: length for entry, length in reference.find(*query) if length}
        assert dict(matches) == expected
        assert [length for _, length in matches] == sorted(expected.values(), reverse=True)
    for entry in reference.entries:
        index.remove(entry)
    assert not index._continuations


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("seed", range(2))
def test_a_lookup_picks_the_entry_that_a_scan_picks(family, seed):
    random = Random(seed)
    cache, blocks = new_cache(family)
    num_hits = 0
    for _ in range(200):
        entry = random_entry(random, blocks, list(cache.entries))
        cache.insert(entry)
        blocks.release(blocks_of(entry.block_table))
        running = random_entry(random, blocks, list(cache.entries))
        entries = [*cache.entries, running]
        for _ in range(3):
            query = (branch(random, entries), random.choice(SALTS))
            match = cache.match(*query, [running])
            assert match == match_by_scan(entries, *query, blocks.empty)
            num_hits += match.source in cache.entries
        cache.record_hit(match)
        cache.evict(60 * MIB)
    assert num_hits > 100


@pytest.mark.parametrize("family", CACHES)
def test_insertion_and_eviction_leave_the_order_that_a_scan_leaves(family, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_ENTRIES", 25)

    def history(index):
        random = Random(0)
        cache, blocks = new_cache(family)
        cache._index = index
        for _ in range(200):
            entry = random_entry(random, blocks, list(cache.entries))
            cache.insert(entry)
            blocks.release(blocks_of(entry.block_table))
            cache.evict(50 * MIB)
            yield contents(cache)

    assert list(history(PrefixIndex())) == list(history(ScanningIndex()))


@pytest.mark.parametrize("num_system_tokens", [3, 600])
def test_a_lookup_compares_tokens_with_few_entries(monkeypatch, num_system_tokens):
    cache, blocks = new_cache("dense")
    system_prompt = array("i", [7] * num_system_tokens)
    for chat in range(200):
        tokens = system_prompt + array("i", [1000 + 2 * chat] * 300)
        cache.insert(CacheEntry(tokens, blocks.make_prefix(blocks.empty, len(tokens))))
    comparisons = []

    def counting_common_prefix(left, right):
        comparisons.append(left)
        return common_prefix(left, right)

    for module in (prefix_index, prompt_cache):
        monkeypatch.setattr(module, "common_prefix", counting_common_prefix)
    for token, num_common in ((1100, num_system_tokens + 99), (1101, num_system_tokens)):
        match = cache.match(system_prompt + array("i", [token] * 100), "", [])
        assert match.length == num_common // 16 * 16
    assert len(cache.entries) == 200
    assert 0 < len(comparisons) <= 10


@pytest.mark.parametrize(
    ("cache_salt", "expected"),
    [
        ("", "5266d665aa807c2b8352182e5e978fdc/1c-135353408c2967bf481c02dbdd964c08-8.page"),
        ("alice", "55bf7f7a57cceb38754fc9236ec11a71/1c-37f20582d5fa8d630683ee43e24a37cd-8.page"),
    ],
)
def test_the_hash_chain_gives_the_file_names_of_format_1(tmp_path, cache_salt, expected):
    index = BlockIndex(CacheFolder(tmp_path, MIB), "a model", [FULL_ATTENTION])
    assert index.block_keys(array("i", range(264)), cache_salt)[-1].name == expected
