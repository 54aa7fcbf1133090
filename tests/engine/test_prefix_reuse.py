"""The prompt cache and shared pages, by simulation."""

from dataclasses import replace

import pytest

from launcher.engine.protocol.request import Request
from launcher.settings.sizes import MIB
from tests.support.plans import rows_of
from tests.support.simulation import CACHES, Simulation

FAMILIES = ["dense", "sliding", "hybrid"]


def chat_turn(simulation, history, edited):
    """Adds 80 tokens, and an answer of 20. Returns the tokens that were read."""
    history += [len(history) % 97] * 77
    before, number = simulation.read, simulation.now
    simulation.add(Request(number, [*history, 1, 2, 3], 20, boundaries=(len(history),)))
    simulation.drain()
    answer = [output.token.id for output in simulation.outputs if output.request_id == number]
    history += [98] * 23 if edited else [1, 2, 3, *answer]
    return simulation.read - before


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("room_mib", [9, 14.2, 30])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_reads_only_what_is_new_up_to_nine_tenths_of_the_context(family, room_mib, edited):
    simulation, history = Simulation(room_mib, family), []
    while len(history) + 100 <= 0.9 * simulation.scheduler.capacity.max_model_len:
        assert chat_turn(simulation, history, edited) <= 103
    assert len(history) > 700


@pytest.mark.parametrize("family", FAMILIES)
def test_a_busy_chats_old_turns_do_not_push_out_a_quiet_chat(family):
    simulation, quiet, busy = Simulation(24, family), [7] * 900, [8] * 900
    chat_turn(simulation, quiet, edited=True)
    for _ in range(15):
        chat_turn(simulation, busy, edited=True)
    assert chat_turn(simulation, quiet, edited=True) <= 103


def test_a_long_chat_gives_up_only_its_end_to_a_side_request():
    simulation, history = Simulation(20), [7] * 4400
    chat_turn(simulation, history, edited=False)
    simulation.add(Request(-1, [8] * 600, 5))
    simulation.drain()
    assert 103 < chat_turn(simulation, history, edited=False) < 1500


@pytest.mark.parametrize("family", FAMILIES)
def test_sixteen_requests_run_together_if_one_prefix_and_their_tails_fit(family):
    room_mib = {"dense": 37, "sliding": 68, "hybrid": 46}[family]  # unshared, over 256
    simulation = Simulation(room_mib, family, batch__parallel=16)
    simulation.add(*(Request(n, [99] * 3900 + [n] * 30, 30) for n in range(16)))
    assert max(len(rows_of(simulation.step())) for _ in range(40)) == 16
    assert simulation.read < 3888 + 16 * 42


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
@pytest.mark.parametrize("own", [0, 30])
def test_simultaneous_requests_read_their_shared_prefix_once(family, own):
    simulation = Simulation(64, family)
    simulation.add(*(Request(number, [9] * 700 + [number] * own, 50) for number in range(4)))
    simulation.add(Request(4, [8] * 20, 50))
    for _ in range(10):
        simulation.step()
    assert simulation.first_tokens()[0] == 4
    cached = {output.request_id: output.cached_tokens for output in simulation.outputs}
    assert cached == {0: 0, 4: 0} | dict.fromkeys((1, 2, 3), 688)


def test_those_that_wait_for_a_prefix_go_on_when_its_reader_leaves():
    simulation = Simulation(64)
    simulation.add(*(Request(number, [9] * 700, 5) for number in range(3)))
    simulation.step()
    simulation.scheduler.cancel(0)
    simulation.drain()
    assert [output.request_id for output in simulation.outputs if output.finish] == [1, 2]


@pytest.mark.parametrize(("family", "limit"), [("sliding", 5.1), ("hybrid", 3.5)])
def test_a_chat_is_reused_when_one_entry_fits_and_its_answers_are_edited(family, limit):
    simulation = Simulation(64, family, prompt_cache__limit=int(limit * MIB))
    for turn, length in enumerate((600, 620)):
        simulation.add(Request(turn, [99] * length + [98], 5, boundaries=(length,)))
        simulation.drain()
    assert simulation.outputs[-1].cached_tokens == 592
