"""How the disk shares steps and memory with requests, by simulation."""

import errno
import math

import pytest

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
from launcher.engine.scheduling.kv_offload.write_queue import MAX_BLOCKING_SECONDS
from tests.support.plans import rows_of
from tests.support.simulation import CACHES, Simulation


def cached_tokens(simulation, prompt, max_tokens=5):
    """Run a request to its end, and return its number of cached tokens."""
    simulation.add(Request(simulation.now, prompt, max_tokens))
    simulation.drain()
    return simulation.outputs[-1].cached_tokens


@pytest.mark.parametrize("family", CACHES)
def test_chats_that_each_fill_the_memory_take_turns_without_prefilling_again(tmp_path, family):
    simulation = Simulation(12, family).use_disk(tmp_path)
    length = min(int(simulation.scheduler.capacity.max_model_len * 0.8), 2000)
    for turn in range(3):
        prefilled_before = simulation.num_prefilled
        for chat in range(3):
            simulation.add(Request(3 * turn + chat, [chat] * (length + 30 * turn), 5))
        simulation.drain()
        assert simulation.num_prefilled - prefilled_before <= 3 * (30 + 15 if turn else length)


@pytest.mark.parametrize("family", CACHES)
def test_a_sequence_decodes_in_every_step_beside_a_slow_disk(tmp_path, family):
    cached_tokens(Simulation(64, family).use_disk(tmp_path), [1] * 3000)
    simulation = Simulation(64, family).use_disk(tmp_path, steps_per_file=5)
    simulation.add(Request(0, [5], 400), Request(1, [1] * 3000, 2), Request(2, [2] * 900, 2))
    for _ in range(400):
        assert 0 in [
            scheduled.sampling_state.request.id for scheduled in rows_of(simulation.step())
        ]
    assert simulation.first_token_order() == [0, 2, 1]
    assert simulation.num_prefilled < 899 + 16
    assert not simulation.scheduler.disk.holds_blocks


def test_a_burst_restores_its_prefix_once(tmp_path):
    cached_tokens(Simulation(64).use_disk(tmp_path), [1] * 2000)
    simulation = Simulation(64).use_disk(tmp_path)
    simulation.add(*(Request(number, [1] * 2000 + [number + 2] * 9, 50) for number in range(4)))
    simulation.drain()
    assert {output.cached_tokens for output in simulation.outputs} == {2000}
    assert simulation.queue.counts["disk_restores"] == 1


def test_among_many_chats_with_one_system_prompt_each_finds_its_own(tmp_path):
    prompts = [[1] * 300 + [2 + chat] * 20 + list(range(130)) for chat in range(40)]
    first = Simulation(64).use_disk(tmp_path)
    for prompt in prompts:
        cached_tokens(first, prompt)
    for prompt in prompts[::7]:
        assert cached_tokens(Simulation(64).use_disk(tmp_path), [*prompt[:-3], 0, 0]) == 432


def test_a_disk_that_hangs_delays_a_request_for_a_bounded_time(tmp_path):
    simulation = Simulation(12).use_disk(tmp_path, steps_per_file=math.inf)
    simulation.add(Request(0, [1] * 2000, 1))
    while not simulation.outputs:
        simulation.step()
    simulation.add(Request(1, [2] * 2000, 1))
    waited = next(steps for steps in range(99) if simulation.step().scheduled_seqs)
    assert waited == MAX_BLOCKING_SECONDS + 2


def test_a_running_sequence_never_waits_for_the_disk(tmp_path):
    simulation = Simulation(12).use_disk(tmp_path, steps_per_file=math.inf)
    simulation.add(Request(0, [1], 1500), Request(1, [2] * 1900, 1))
    assert all(rows_of(simulation.step()) for _ in range(1500))
    assert simulation.queue.counts["disk_dropped_entries"] == 1


def test_an_entry_that_was_dropped_from_the_queue_is_written_at_the_end(tmp_path):
    simulation = Simulation(64).use_disk(tmp_path)
    disk = simulation.scheduler.disk
    simulation.add(Request(0, [1] * 900, 1))
    while not disk.drop_transfer():
        simulation.step()
    disk.offer_dropped()
    simulation.drain()
    assert cached_tokens(Simulation(64).use_disk(tmp_path), [1] * 900) == 896


def test_a_full_disk_is_a_miss_and_one_warning(tmp_path, monkeypatch, caplog):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    simulation = Simulation(64, prompt_cache__limit=2048).use_disk(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(CacheFolder, "write", write)
        assert [cached_tokens(simulation, [1] * 900) for _ in range(3)] == [0, 0, 0]
    assert caplog.text.count("No space left") == 1
    assert [cached_tokens(simulation, [1] * 900) for _ in range(2)] == [0, 896]


def test_a_full_folder_evicts_its_oldest_entry_from_the_end(tmp_path):
    def reused(token):
        return cached_tokens(Simulation(64).use_disk(tmp_path, limit_mib=0.33), [token] * 1020, 1)

    assert [reused(token) for token in (1, 2, 3, 1, 4, 5)] == [0, 0, 0, 1008, 0, 0]
    assert reused(1) == 1008
    assert reused(2) in (0, 256, 512, 768)
