"""The prompt cache and shared pages, by simulation."""

from dataclasses import replace

import pytest

from launcher.engine.protocol.request import Request
from launcher.settings.sizes import MIB
from tests.support.plans import rows_of
from tests.support.simulation import CACHES, Simulation

FAMILIES = ["dense", "sliding", "hybrid"]


def chat_turn(simulation, history, edited):
    """Add a turn of 80 prompt and 20 completion tokens, and return how many were prefilled.

    With `edited`, the history gets other tokens in place of the completion.
    """
    history += [len(history) % 97] * 77
    prefilled_before = simulation.num_prefilled
    number = simulation.now
    simulation.add(Request(number, [*history, 1, 2, 3], 20, boundaries=(len(history),)))
    simulation.drain()
    completion = [output.token.id for output in simulation.outputs if output.request_id == number]
    history += [98] * 23 if edited else [1, 2, 3, *completion]
    return simulation.num_prefilled - prefilled_before


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("capacity_mib", [9, 14.2, 30])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_prefills_only_what_is_new_up_to_nine_tenths_of_the_context(
    family, capacity_mib, edited
):
    simulation = Simulation(capacity_mib, family)
    history = []
    while len(history) + 100 <= 0.9 * simulation.scheduler.capacity.max_model_len:
        assert chat_turn(simulation, history, edited) <= 103
    assert len(history) > 700


@pytest.mark.parametrize("family", FAMILIES)
def test_a_busy_chats_old_turns_do_not_push_out_a_quiet_chat(family):
    simulation = Simulation(24, family)
    quiet = [7] * 900
    busy = [8] * 900
    chat_turn(simulation, quiet, edited=True)
    for _ in range(15):
        chat_turn(simulation, busy, edited=True)
    assert chat_turn(simulation, quiet, edited=True) <= 103


def test_a_long_chat_gives_up_only_its_end_to_a_side_request():
    simulation = Simulation(20)
    history = [7] * 4400
    chat_turn(simulation, history, edited=False)
    simulation.add(Request(-1, [8] * 600, 5))
    simulation.drain()
    assert 103 < chat_turn(simulation, history, edited=False) < 1500


@pytest.mark.parametrize("family", FAMILIES)
def test_sixteen_requests_run_together_if_one_prefix_and_their_tails_fit(family):
    capacity_mib = {"dense": 37, "sliding": 68, "hybrid": 46}[family]  # without sharing: over 256
    simulation = Simulation(capacity_mib, family, batch__parallel=16)
    simulation.add(*(Request(number, [99] * 3900 + [number] * 30, 30) for number in range(16)))
    assert max(len(rows_of(simulation.step())) for _ in range(40)) == 16
    assert simulation.num_prefilled < 3888 + 16 * 42


def test_no_prompt_cache_keeps_and_reuses_nothing():
    simulation = Simulation(64, prompt_cache__enabled=False)
    request = Request(0, [1] * 100, 50)
    for number in range(3):
        simulation.add(replace(request, id=number))
        simulation.step()
    simulation.drain()
    assert not simulation.blocks
    assert {output.cached_tokens for output in simulation.outputs} == {0}


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("num_unique_tokens", [0, 30])
def test_simultaneous_requests_prefill_their_shared_prefix_once(family, num_unique_tokens):
    simulation = Simulation(64, family)
    simulation.add(
        *(Request(number, [9] * 700 + [number] * num_unique_tokens, 50) for number in range(4))
    )
    simulation.add(Request(4, [8] * 20, 50))
    for _ in range(10):
        simulation.step()
    assert simulation.first_token_order()[0] == 4
    cached = {output.request_id: output.cached_tokens for output in simulation.outputs}
    assert cached == {0: 0, 4: 0} | dict.fromkeys((1, 2, 3), 688)


def test_requests_that_wait_for_a_prefix_go_on_when_its_prefill_is_cancelled():
    simulation = Simulation(64)
    simulation.add(*(Request(number, [9] * 700, 5) for number in range(3)))
    simulation.step()
    simulation.scheduler.cancel(0)
    simulation.drain()
    assert [output.request_id for output in simulation.outputs if output.finish] == [1, 2]


@pytest.mark.parametrize(("family", "limit_mib"), [("sliding", 5.1), ("hybrid", 3.5)])
def test_a_chat_is_reused_when_one_entry_fits_and_its_completions_are_edited(family, limit_mib):
    simulation = Simulation(64, family, prompt_cache__limit=int(limit_mib * MIB))
    for turn, length in enumerate((600, 620)):
        simulation.add(Request(turn, [99] * length + [98], 5, boundaries=(length,)))
        simulation.drain()
    assert simulation.outputs[-1].cached_tokens == 592
