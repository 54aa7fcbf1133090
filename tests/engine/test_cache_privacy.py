"""What one client can learn of another's prompt from the prompt cache, by simulation."""

from dataclasses import replace
from random import Random

import pytest

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.progress import progress_of
from tests.support.simulation import CACHES, Simulation

SECRET = Random(0).choices(range(10, 90), k=700)
WRONG_TOKEN = 5


def observe(simulation, prompt, cache_salt=""):
    """Run a request, and return what `usage`, `/v1/status` and `/metrics` show meanwhile."""
    request_id = simulation.now
    prefilled_before = simulation.num_prefilled
    simulation.add(Request(request_id, prompt, 1, cache_salt=cache_salt))
    simulation.step()
    progress = progress_of(simulation.queue, simulation.now)[request_id]
    simulation.drain()
    counts = simulation.queue.counts
    return {
        "cached_tokens": simulation.outputs[-1].cached_tokens,
        "prefilled_tokens": simulation.num_prefilled
        - prefilled_before,  # which the response time shows
        "progress": progress._replace(tokens_per_second=None),
        "counts": [
            counts[name] for name in ("prompt_cache_hits", "reused_tokens", "disk_restores")
        ],
        "cache_bytes": simulation.scheduler.prompt_cache.bytes,
    }


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("known", [0, 40, 325])
@pytest.mark.parametrize("padding", [0, 1, 300])
def test_a_right_and_a_wrong_guess_at_one_token_look_the_same(family, known, padding):
    """The second request looks for a snapshot that the guess may have left."""

    def guess(token):
        simulation = Simulation(64, family)
        observe(simulation, SECRET[:400])
        first = observe(simulation, [*SECRET[:known], token] + [1] * padding)
        return first, observe(simulation, [*SECRET[:known], 2, 2])

    assert guess(SECRET[known]) == guess(WRONG_TOKEN)


@pytest.mark.parametrize("family", CACHES)
def test_waiting_for_a_running_prompt_confirms_no_token(family):
    known = 325

    def guess(token):
        simulation = Simulation(64, family)
        simulation.add(Request(-1, SECRET, 1))
        simulation.add(Request(-2, [*SECRET[:known], token, 1], 1))
        simulation.drain()
        return observe(simulation, [*SECRET[:known], 2, 2])["counts"]

    assert guess(SECRET[known]) == guess(WRONG_TOKEN)


@pytest.mark.parametrize("known", [100, 256, 325])
def test_a_restore_from_disk_confirms_no_token(tmp_path, known):
    """The guess at 100 is the 64th token beyond what memory holds, the least that is restored."""

    def guess(token):
        folder = tmp_path / str(token)
        observe(Simulation(64).use_disk(folder), SECRET)
        simulation = Simulation(64).use_disk(folder)
        observe(simulation, SECRET[:37])
        return observe(simulation, [*SECRET[:known], token, 1])

    assert guess(SECRET[known]) == guess(WRONG_TOKEN)


def test_reuse_goes_in_steps_of_16():
    simulation = Simulation(64)
    observe(simulation, SECRET)
    for shared, reported in ((15, 0), (16, 16), (31, 16), (650, 640)):
        seen = observe(simulation, [*SECRET[:shared], 1, 2])
        assert seen["cached_tokens"] == reported
        assert seen["prefilled_tokens"] == shared + 1 - reported
    assert simulation.queue.counts["prompt_cache_hits"] == 3
    assert simulation.queue.counts["reused_tokens"] == 16 + 16 + 640


@pytest.mark.parametrize("family", CACHES)
def test_a_shared_system_prompt_is_reused_to_its_end_and_reported_in_steps(family):
    simulation = Simulation(64, family)
    simulation.add(Request(-1, SECRET[:200], 1, boundaries=(100,)))
    simulation.drain()
    seen = observe(simulation, [*SECRET[:100], 1, 2])
    assert (seen["cached_tokens"], seen["prefilled_tokens"]) == (96, 1)


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_salts_separate_finished_requests(tmp_path, family, tier):
    simulation = Simulation(200, family)
    for expected in (0, 688):
        for cache_salt in ("", "alice", "bob", "\ud800"):
            if tier == "disk":
                simulation = Simulation(200, family).use_disk(tmp_path)
            assert observe(simulation, SECRET, cache_salt)["cached_tokens"] == expected


@pytest.mark.parametrize("family", CACHES)
def test_salts_separate_running_requests(family):
    simulation = Simulation(200, family)
    alice = Request(0, SECRET, 50, cache_salt="alice")
    simulation.add(alice, replace(alice, id=1), replace(alice, id=2, cache_salt="bob"))
    assert simulation.step().scheduled_seqs and simulation.scheduler.started == [0, 2]
    while not simulation.outputs:
        simulation.step()
    simulation.add(replace(alice, id=3, cache_salt=""))
    simulation.drain()
    cached = {output.request_id: output.cached_tokens for output in simulation.outputs}
    assert cached == {0: 0, 1: 688, 2: 0, 3: 0}


def test_an_entry_keeps_its_salt_when_it_is_cut_short_or_restored(tmp_path):
    observe(Simulation(64).use_disk(tmp_path), SECRET, "alice")
    simulation = Simulation(64).use_disk(tmp_path)
    assert observe(simulation, SECRET, "alice")["cached_tokens"] == 688
    prompt_cache = simulation.scheduler.prompt_cache
    prompt_cache.evict(prompt_cache.bytes - 1)
    assert prompt_cache.max_entry_length == 512
    assert observe(simulation, SECRET)["cached_tokens"] == 0
