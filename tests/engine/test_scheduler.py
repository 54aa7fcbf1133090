"""The scheduler by simulation: a stand-in follows its batches, and counts bytes on its own."""

from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.request import Request, Token
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.planning.costs import Costs
from launcher.planning.fit import longest
from launcher.planning.shape import CacheGroup, ModelShape
from launcher.settings.sizes import KIB, MIB
from tests.support.plans import plan_for

FULL = CacheGroup("full", 4, KIB)  # 1 MiB a page
CACHES = [
    (FULL,),
    (FULL, CacheGroup("sliding", 4, KIB, window=100)),
    (FULL, CacheGroup("recurrent", 2, 99 * KIB)),
]


@dataclass
class State:
    tokens: list
    capacity: int
    chunk: int = 1


class Simulation:
    def __init__(self, room_mib, caches=(FULL,), **overrides):
        self.shape = ModelShape("synthetic", "", "float32", 0, "", caches, 2000, 100, 1, 1, 0)
        self.costs = Costs(
            self.shape, fixed_bytes=0, token_bytes=4 * KIB, score_bytes=4, context_bytes=0
        )
        defaults = {
            "allocator.cache_limit": MIB,
            "prompt_cache.limit": 4 * MIB,
            "batch.prefill_step": 256,
        }
        plan = plan_for(
            None, defaults | {key.replace("__", "."): v for key, v in overrides.items()}
        )
        self.limit = size = int(room_mib * MIB)
        context = longest(2000, lambda length: self.costs.request_bytes(length, 16) <= size)
        self.scheduler = Scheduler(
            plan.settings, Room(size, context, self.costs, None, 16, plan.budget)
        )
        self.states, self.rows, self.outputs, self.now = {}, [], [], 0

    def step(self):
        self.now += 1
        scheduler = self.scheduler
        if not scheduler.advance():
            self.batch = batch = scheduler.schedule(self.now)
            self.follow(batch)
        for row in self.rows:
            state = self.states[row.key]
            state.tokens.append(row.tokens[-1])
            state.capacity, state.chunk = row.capacity, 1
            assert state.tokens == list(row.tokens), "a state holds another sequence's tokens"
            assert len(state.tokens) <= state.capacity
        tokens = {row.key: [Token(sum(row.tokens) % 50)] for row in self.rows}
        self.outputs += scheduler.record(tokens) + scheduler.take_failures()

    def follow(self, batch):
        for key in batch.drop:
            del self.states[key]
        for each in batch.open:
            self.open(each)
        for chunk in batch.prefill:
            self.states[chunk.key].tokens += chunk.tokens
            self.states[chunk.key].chunk = len(chunk.tokens)
        for each in batch.snapshots:
            self.open(each)
        self.rows = batch.decode
        held = sum(self.shape.cache_bytes(s.capacity, s.chunk) for s in self.states.values())
        reads = [(len(chunk.tokens), len(self.states[chunk.key].tokens)) for chunk in batch.prefill]
        total = held + self.costs.prefill_bytes(reads) + batch.buffer_bytes
        assert total <= self.scheduler.room.bytes
        assert total <= self.limit or len(self.scheduler.running) == 1 or not total
        assert self.scheduler.prompt_cache.bytes <= self.scheduler.prompt_cache.limit_bytes
        assert len(self.scheduler.running) <= self.scheduler.settings.batch.parallel
        assert len(batch.prefill) <= self.scheduler.settings.batch.max_prefill

    def open(self, order):
        source = self.states[order.source] if order.source is not None else State([], 0)
        assert self.shape.rewinds or len(source.tokens) == order.length
        self.states[order.key] = State(source.tokens[: order.length], order.capacity, source.chunk)

    def press(self, limit):
        self.limit = limit
        self.scheduler.set_ceiling(limit)

    def drain(self):
        for _ in range(30_000):
            self.step()
            if not self.scheduler.running and not self.scheduler.waiting:
                return
        raise AssertionError("a request starves")


EVENTS = st.one_of(
    st.tuples(
        st.just("add"), st.integers(0, 2), st.integers(1, 900), st.sampled_from([1, 9, 300, None])
    ),
    st.tuples(st.just("add"), st.integers(0, 2), st.integers(100, 260), st.just(200)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("press"), st.floats(-0.2, 1.2)),
    st.tuples(st.just("run"), st.integers(1, 150)),
)


@settings(max_examples=100)
@given(
    st.floats(3, 12),
    st.sampled_from(CACHES),
    st.integers(1, 6),
    st.lists(EVENTS, min_size=6, max_size=25),
)
def test_reservations_never_pass_the_budget_and_every_request_ends(
    room_mib, caches, parallel, events
):
    simulation = Simulation(room_mib, caches, batch__parallel=parallel, memory__max_wait=100)
    scheduler, asked, cancelled = simulation.scheduler, set(), set()
    for number, (kind, *values) in enumerate(events):
        if kind == "add":
            topic, length, max_tokens = values
            prompt = [topic] * (length // 2) + [number] * (length - length // 2)
            scheduler.add(Request(number, prompt, max_tokens, boundaries=(length // 2,)))
            asked.add(number)
        elif kind == "cancel" and values[0] in asked:
            scheduler.cancel(values[0])
            cancelled.add(values[0])
        elif kind == "press":
            simulation.press(int(values[0] * scheduler.room.bytes))
        for _ in range(values[0] if kind == "run" else 1):
            simulation.step()
    simulation.press(scheduler.room.bytes)
    simulation.drain()

    ended = [output.request_id for output in simulation.outputs if output.is_last]
    assert len(ended) == len(set(ended))
    assert set(ended) | cancelled == asked
    assert scheduler.reserved_bytes == 0
    assert simulation.states.keys() == scheduler.prompt_cache.entries.keys()
    pressed = any(event[0] == "press" for event in events)
    for output in simulation.outputs:
        if output.failure:
            _, _, length, max_tokens = events[output.request_id]
            too_long = length + (max_tokens or 1) > scheduler.room.context
            assert too_long == (output.failure.code == "context_length_exceeded")
            assert too_long or pressed


def test_what_gives_way_first():
    simulation = Simulation(8)
    scheduler = simulation.scheduler
    scheduler.add(Request(0, [1] * 50, 2))
    simulation.drain()

    def state_after(*requests):
        for request in requests:
            scheduler.add(request)
        simulation.step()
        batch = simulation.batch
        chunk = sum(len(each.tokens) for each in batch.prefill)
        return (
            batch.buffer_bytes == MIB,
            scheduler.prompt_cache.bytes > 0,
            chunk,
            len(scheduler.waiting),
        )

    assert state_after(Request(1, [2] * 1000, 9)) == (True, True, 256, 0)
    assert state_after(Request(2, [3] * 200, 9)) == (False, True, 256, 0)
    assert state_after(Request(3, [4] * 200, 9)) == (False, False, 256, 0)
    assert state_after(Request(4, [5] * 200, 9)) == (False, False, 128, 0)
    scheduler.settings = scheduler.settings.model_copy(
        update={"batch": scheduler.settings.batch.model_copy(update={"parallel": 9})}
    )
    assert state_after(Request(5, [6] * 200, 9))[3] == 1
    assert not scheduler.counts["pauses"]


def test_a_request_without_max_tokens_does_not_block_others():
    simulation = Simulation(6)
    for number in range(4):
        simulation.scheduler.add(Request(number, [number] * 10))
    simulation.step()
    assert len(simulation.rows) == 4


def test_a_long_prompt_is_read_in_small_chunks_while_others_decode():
    simulation = Simulation(64, batch__mixed_prefill_step=32)
    simulation.scheduler.add(Request(0, [1] * 5, 500))
    simulation.step()
    simulation.scheduler.add(Request(1, [2] * 1000, 5))
    for _ in range(20):
        simulation.step()
        assert [len(chunk.tokens) for chunk in simulation.batch.prefill] == [32]
        assert len(simulation.rows) == 1


def test_work_stops_within_one_chunk_of_a_cancel():
    simulation = Simulation(64)
    simulation.scheduler.add(Request(0, [1] * 1500, 5))
    simulation.step()
    simulation.scheduler.cancel(0)
    simulation.step()
    assert (simulation.batch.prefill, simulation.scheduler.reserved_bytes) == ([], 0)


def test_no_prompt_cache_keeps_and_reuses_nothing():
    simulation = Simulation(64, prompt_cache__enabled=False)
    request = Request(0, [1] * 100, 50)
    for number in range(3):
        simulation.scheduler.add(replace(request, id=number))
        simulation.step()
    simulation.drain()
    assert not simulation.states
    assert {output.cached_tokens for output in simulation.outputs} == {0}


@pytest.mark.parametrize("caches", CACHES)
@pytest.mark.parametrize("own", [0, 30])
def test_simultaneous_requests_read_their_shared_prefix_once(caches, own):
    simulation = Simulation(64, caches, prompt_cache__limit=16 * MIB)
    scheduler = simulation.scheduler
    for number in range(4):
        scheduler.add(Request(number, [9] * 700 + [number] * own, 50))
    scheduler.add(Request(4, [8] * 20, 50))
    simulation.step()
    assert [output.request_id for output in simulation.outputs] == [4]
    for _ in range(8):
        simulation.step()
    cached = {output.request_id: output.cached_tokens for output in simulation.outputs}
    assert cached == {0: 0, 4: 0} | dict.fromkeys((1, 2, 3), 700 if own else 699)


def test_those_that_wait_for_a_prefix_go_on_when_its_reader_leaves():
    simulation = Simulation(64)
    for number in range(3):
        simulation.scheduler.add(Request(number, [9] * 700, 5))
    simulation.step()
    simulation.scheduler.cancel(0)
    simulation.drain()
    assert [output.request_id for output in simulation.outputs if output.finish] == [1, 2]


@pytest.mark.parametrize("caches", CACHES[1:])
def test_a_chat_is_reused_when_one_entry_fits_and_its_answers_are_edited(caches):
    simulation = Simulation(64, caches, prompt_cache__limit=5 * MIB)
    for turn, length in enumerate((600, 620)):
        simulation.scheduler.add(Request(turn, [99] * length + [98], 5, boundaries=(length,)))
        simulation.drain()
    assert simulation.outputs[-1].cached_tokens == 600
