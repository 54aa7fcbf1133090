"""The scheduler's memory limits and fairness, by simulation."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.engine.protocol.request import Request
from launcher.settings.sizes import MIB
from tests.support.plans import chunks_of, rows_of
from tests.support.simulation import ALL_CACHES, Simulation

TOPICS = st.integers(0, 2)
GROUPS = st.sampled_from([None, 0, 0, 1])
EVENTS = st.one_of(
    st.tuples(
        st.just("add"), TOPICS, st.integers(1, 1200), st.sampled_from([1, 9, 300, None]), GROUPS
    ),
    st.tuples(st.just("add"), TOPICS, st.integers(100, 520), st.just(200), GROUPS),
    st.tuples(st.just("reply"), st.integers(0, 12), st.integers(1, 300)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("press"), st.floats(-0.2, 1.2)),
    st.tuples(st.just("run"), st.integers(1, 150)),
)


@pytest.mark.long
@settings(max_examples=150)
@given(
    st.floats(4, 14),
    st.sampled_from(list(ALL_CACHES)),
    st.integers(1, 6),
    st.sampled_from([None, 0, 3 * MIB]),
    st.sampled_from([0, 7]),
    st.sampled_from([None, 1, 4]),
    st.lists(EVENTS, min_size=6, max_size=25),
)
def test_reservations_never_pass_the_budget_and_every_request_ends(
    tmp_path_factory, capacity_mib, family, parallel, cache_limit, lookup_tokens, disk_steps, events
):
    overrides = {} if cache_limit is None else {"prompt_cache__limit": cache_limit}
    overrides["model__lookup_tokens"] = lookup_tokens
    simulation = Simulation(
        capacity_mib,
        family,
        copied_prefix_tokens=600 * (parallel % 2),
        batch__parallel=parallel,
        memory__max_wait=100,
        **overrides,
    )
    if disk_steps:
        simulation.use_disk(tmp_path_factory.mktemp("disk"), steps_per_file=disk_steps)
    scheduler = simulation.scheduler
    requests = {}
    cancelled = set()
    for number, (kind, *values) in enumerate(events):
        if kind == "add":
            topic, length, max_tokens, group = values
            prompt = [topic] * (length // 2) + [number] * (length - length // 2)
            max_tokens = max_tokens or (None if scheduler.capacity.max_model_len < 2000 else 400)
            requests[number] = Request(
                number, prompt, max_tokens, boundaries=(length // 2,), group=group
            )
        elif (
            kind == "reply" and requests
        ):  # the latest chat goes on, with its last completion cut short
            previous = requests[max(requests)]
            num_cut, num_added = values
            completion = [
                output.token.id
                for output in simulation.outputs
                if output.request_id == previous.id and output.token
            ]
            prompt = [
                *previous.prompt,
                *completion[: len(completion) - num_cut],
                *[number] * num_added,
            ]
            requests[number] = Request(number, prompt, 20, boundaries=(len(prompt) - 1,))
        elif kind == "cancel" and values[0] in requests:
            scheduler.cancel(values[0])
            cancelled.add(values[0])
        elif kind == "press":
            simulation.set_ceiling(int(values[0] * scheduler.capacity.available_bytes))
        if number in requests:
            scheduler.add(requests[number])
        for _ in range(values[0] if kind == "run" else 1):
            simulation.step()
    simulation.set_ceiling(scheduler.capacity.available_bytes)
    simulation.drain()

    ended = [output.request_id for output in simulation.outputs if output.is_last]
    assert len(ended) == len(set(ended))
    assert set(ended) | cancelled == requests.keys()
    assert scheduler.reserved_bytes == 0
    assert simulation.blocks.keys() == simulation.cached_blocks()
    pressed = any(event[0] == "press" for event in events)
    for output in simulation.outputs:
        if output.failure:
            request = requests[output.request_id]
            too_long = bool(scheduler.capacity.refusal(len(request.prompt), request.max_tokens))
            assert too_long == (output.failure.code == "context_length_exceeded")
            assert too_long or pressed


def test_the_order_in_which_memory_is_given_up():
    def state_beside(length):
        """Return (cache entries, whether MLX keeps its buffers, prefill tokens, waiting)."""
        simulation = Simulation(12.5)
        for number in range(6):
            simulation.add(Request(number, [number] * 50, 2))
            simulation.drain()
        simulation.add(Request(6, [6] * length, 9), Request(7, [7] * 200, 9))
        step = simulation.step()
        entries = simulation.scheduler.prompt_cache.entries
        keeps_buffers = step.buffer_bytes == MIB
        return len(entries), keeps_buffers, sum(chunks_of(step)), len(simulation.queue.waiting)

    assert state_beside(700) == (6, True, 256, 0)
    assert state_beside(1200) == (4, True, 256, 0)
    assert state_beside(1500) == (4, False, 256, 0)
    assert state_beside(2500) == (0, False, 256, 0)
    assert state_beside(2800) == (0, False, 64, 0)
    assert state_beside(3000)[3] == 1


def test_a_request_without_max_tokens_does_not_block_others():
    simulation = Simulation(6)
    simulation.add(*(Request(number, [number] * 10) for number in range(4)))
    assert len(rows_of(simulation.step())) == 4


def test_a_long_prompt_is_prefilled_in_small_chunks_while_others_decode():
    simulation = Simulation(64, batch__mixed_prefill_step=32)
    simulation.add(Request(0, [1] * 5, 500))
    simulation.step()
    simulation.add(Request(1, [2] * 1000, 5))
    for _ in range(20):
        step = simulation.step()
        assert (chunks_of(step), len(rows_of(step))) == ([32], 1)


def test_work_stops_within_one_chunk_of_a_cancel():
    simulation = Simulation(64)
    simulation.add(Request(0, [1] * 1500, 5))
    simulation.step()
    simulation.scheduler.cancel(0)
    assert (simulation.step().scheduled_seqs, simulation.scheduler.reserved_bytes) == ([], 0)


def test_long_prompts_finish_in_order_of_arrival():
    simulation = Simulation(512)
    simulation.add(*(Request(number, [number] * 8000, 2) for number in range(8)))
    for number in range(8):
        while number not in simulation.first_token_order():
            simulation.step()
        assert simulation.num_prefilled <= (number + 1) * 8000 + 256


def test_short_prompts_overtake_a_long_one_without_starving_it():
    simulation = Simulation(512, batch__mixed_prefill_step=256)
    simulation.add(Request(0, [0] * 8000, 2))
    for number in range(1, 8000 // 128 + 2):
        simulation.add(Request(number, [number] * 100, 1))
        simulation.step()
        assert number in simulation.first_token_order()
    assert 0 in simulation.first_token_order()


@pytest.mark.parametrize("capacity_mib", [64, 6])  # the batch is full, or memory is
def test_a_new_request_preempts_one_sequence_of_a_request_with_many_choices(capacity_mib):
    simulation = Simulation(capacity_mib)
    simulation.add(*(Request(number, [1] * 20, 200, group=0) for number in range(128)))
    for _ in range(5):
        simulation.step()
    simulation.add(Request(999, [2] * 10, 10))
    simulation.step()
    assert 999 in simulation.first_token_order()
    assert simulation.queue.counts["pauses"] == 1


def test_with_a_batch_of_one_new_requests_take_turns_with_the_choices_of_an_older_one():
    simulation = Simulation(64, batch__parallel=1)
    simulation.add(*(Request(number, [1] * 20, 5, group=0) for number in range(3)))
    for number in (10, 11, 12):
        simulation.step()
        simulation.add(Request(number, [number] * 10, 2))
    while len(simulation.first_token_order()) < 2:
        simulation.step()
    simulation.add(Request(13, [13] * 10, 2))
    simulation.drain()
    assert simulation.first_token_order() == [0, 10, 11, 12, 1, 13, 2]


def test_two_requests_with_many_choices_share_the_batch_equally():
    simulation = Simulation(64)
    simulation.add(
        *(Request(number, [number // 50] * 20, 30, group=number // 50) for number in range(100))
    )
    for _ in range(100):
        simulation.step()
    assert Counter(seq.group for seq in simulation.queue.running) == {0: 4, 1: 4}
