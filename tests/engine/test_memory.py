"""Memory limits and known memory failures, on a real engine with scripted memory readings."""

import gc
import io
import logging
from itertools import count

import mlx.core as mx
import pytest

from launcher.engine.core.startup import restart_engine
from launcher.engine.model.weights import parameter_bytes
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.errors import DoesNotFit
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import GIB, MIB
from tests.support.models import FAMILIES
from tests.support.plans import engine_for, plan_for, run, start, tokens_of

WIDE = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128}  # 4 MiB a page


def requests(number, length=40, max_tokens=6, **options):
    return [
        Request(n, [(n + i) % 200 for i in range(length)], max_tokens, **options)
        for n in range(number)
    ]


def arrays_in(root):
    """Return the MLX arrays that can be reached from `root`."""
    arrays = []
    seen = set()
    stack = [root]
    while stack:
        value = stack.pop()
        if isinstance(value, mx.array):
            arrays.append(value)
        elif id(value) not in seen and not isinstance(value, type):
            seen.add(id(value))
            stack += gc.get_referents(value)
    return arrays


def scripted(plan, reading):
    """Start an engine that polls memory at every step, and then sees `reading[0]`."""
    engine, _ = start(plan, lambda: reading[0])
    engine.clock = count(10**9).__next__
    return engine


@pytest.mark.slow_unless("dense", "hybrid")
@pytest.mark.parametrize("family", FAMILIES)
def test_reservations_cover_what_is_allocated_and_all_of_it_is_freed(tiny, family):
    overrides = {"batch.prefill_step": 64, "allocator.cache_limit": 0, "prompt_cache.limit": "1MiB"}
    engine = engine_for(tiny(family), overrides)
    weights_bytes = engine.executor.allocator.weights_bytes
    options = SamplingParams(temperature=1, top_p=0.9, logprobs=3)
    for request in [
        *requests(3, 150, 120),
        Request(9, [7] * 90, 30, options, prompt_logprobs=True),
    ]:
        engine.add(request)
    gc.disable()  # a state that waits for the collector is over the budget until then
    try:
        while engine.busy:
            before = engine.stats()
            mx.reset_peak_memory()
            engine.step()
            mx.synchronize()
            after = engine.stats()
            promised_bytes = max(
                stats.reserved_bytes + stats.prompt_cache_bytes + stats.padding_bytes
                for stats in (before, after)
            )
            assert after.peak_bytes - weights_bytes <= promised_bytes
        engine.scheduler.drop_prompt_cache()
        engine.step()
        assert engine.stats().reserved_bytes == engine.stats().padding_bytes == 0
        assert mx.get_active_memory() - weights_bytes < 20_000
    finally:
        gc.enable()


def test_the_engine_recovers_when_other_programs_free_memory(tiny):
    reading = [Reading(GIB, 12 * GIB)]
    engine = scripted(plan_for(tiny(), {"memory.max_wait": 100}), reading)
    assert len(run(engine, requests(1))[0]) == 6

    reading[0] = Reading(GIB, GIB // 2)  # RSS is flat: what others took shows only as available
    engine.add(Request(1, [1, 2, 3], 4))
    assert [engine.step() for _ in range(10)] == [[]] * 10
    stats = engine.stats()
    assert (stats.accepting, stats.held, stats.prompt_cache_bytes, stats.cached_bytes) == (
        False,
        {1},
        0,
        0,
    )

    reading[0] = Reading(GIB, 12 * GIB)
    assert len([output for _ in range(10) for output in engine.step()]) == 4
    assert engine.stats().accepting


def test_a_request_held_too_long_fails_with_the_numbers(tiny):
    reading = [Reading(GIB, 12 * GIB)]
    engine = scripted(plan_for(tiny(), {"memory.max_wait": 5}), reading)
    reading[0] = Reading(GIB, GIB // 2)
    engine.add(Request(1, [1, 2, 3], 4))
    (output,) = [output for _ in range(10) for output in engine.step()]
    assert output.failure.code == "memory_pressure"
    assert "memory.host_reserve (1.00 GiB)" in output.failure.message


def test_loading_stops_when_the_reserve_is_gone(tiny):
    with pytest.raises(DoesNotFit, match="Loading stopped"):
        start(plan_for(tiny(), {"memory.max_wait": 0.01}), lambda: Reading(GIB, GIB // 2))


def test_eviction_under_pressure_returns_the_buffers(tiny):
    reading = [Reading(GIB, 12 * GIB)]
    engine = scripted(plan_for(tiny(**WIDE)), reading)
    run(engine, requests(4))
    allocated_bytes = mx.get_active_memory() + mx.get_cache_memory()
    assert engine.stats().prompt_cache_bytes // MIB == 16
    reading[0] = Reading(GIB, GIB // 2)
    engine.step()
    assert allocated_bytes - mx.get_active_memory() - mx.get_cache_memory() >= 16 * MIB


def test_only_a_footprint_past_the_emergency_limit_clears_the_caches(tiny):
    plan = plan_for(tiny())
    reading = [Reading(GIB, 12 * GIB)]
    engine = scripted(plan, reading)
    run(engine, requests(2))
    reading[0] = Reading(plan.budget.bytes - GIB, 12 * GIB)
    assert len(run(engine, requests(1))[0]) == 6
    assert not engine.stats().clears["emergency"]
    reading[0] = Reading(plan.budget.emergency_bytes + 1, 12 * GIB)
    engine.step()
    assert (engine.stats().clears["emergency"], engine.stats().prompt_cache_bytes) == (1, 0)


@pytest.mark.long
def test_an_oversized_request_is_refused_before_prefill_and_the_next_is_served(tiny):
    plan = plan_for(tiny(**WIDE), {"memory.budget_gib": 0.326})
    engine, engine_info = start(plan)
    context = engine_info.capacity.max_model_len
    assert 256 <= context < 4096
    outputs = run(engine, [Request(0, [1] * context, 1), Request(1, [1] * (context - 2), 2)])
    failure = outputs[0][0].failure
    assert failure.code == "context_length_exceeded"
    for part in (
        f"is {context} tokens",
        f"needs {context + 1}",
        f"{plan.budget.bytes:,} bytes",
        "--gpu-memory-utilization-gb",
    ):
        assert part in failure.message
    assert outputs[1][-1].finish == "length"
    assert engine.stats().reserved_bytes == 0


@pytest.mark.long
def test_a_kv_budget_is_named_where_it_is_the_limit(tiny):
    plan = plan_for(tiny(**WIDE), {"kv.budget": "8MiB"})
    assert plan.merged["kv.max_context"].where == "the longest that kv.budget allows"
    (output,) = run(start(plan)[0], [Request(0, [1] * 500, 100)])[0]
    assert "12.0 MiB; kv.budget (--kv-cache-budget) allows 8.0 MiB" in output.failure.message


@pytest.mark.long
def test_no_sampling_option_lets_the_prompt_cache_exceed_its_limit(tiny):
    engine = engine_for(tiny(**WIDE), {"prompt_cache.limit": "6MiB"})
    for options in (
        SamplingParams(),
        SamplingParams(temperature=1, seed=3),
        SamplingParams(logprobs=2),
    ):
        run(engine, requests(3, sampling=options))
        assert engine.stats().prompt_cache_bytes // MIB == 4
    kept = list(engine.scheduler.prompt_cache.entries)
    run(engine, requests(1, length=300))  # two pages: larger than the cap, so it is skipped
    assert list(engine.scheduler.prompt_cache.entries) == kept


@pytest.mark.parametrize(
    ("wired", "expected"), [(0, set()), ("2GiB", {2 * GIB}), (None, {4 * GIB})]
)
def test_limits_reach_mlx_and_the_log(tiny, monkeypatch, caplog, wired, expected):
    overrides = {"memory.budget_gib": 4, "allocator.cache_limit": "64MiB", "batch.prefill_step": 16}
    overrides |= {} if wired is None else {"memory.wired_limit": wired}
    plan = plan_for(tiny(), overrides, profile="m-series-16g", hardware=None)
    asked = set()
    monkeypatch.setattr(mx, "set_wired_limit", asked.add)
    with caplog.at_level(logging.INFO, "launcher"):
        engine, _ = start(plan)
    run(engine, requests(2))
    assert asked == expected
    assert mx.set_cache_limit(64 * MIB) == 64 * MIB
    assert 3 * GIB < mx.get_memory_limit() <= 4 * GIB
    assert "MLX limits: memory 4.00 GiB, cache 64.0 MiB" in caplog.text


@pytest.mark.parametrize("family", ["hybrid", "mamba", "sparse-mla", "sliding"])
@pytest.mark.long
def test_no_graph_grows_in_a_batch_that_never_drains(tiny, family):
    engine = engine_for(tiny(family))
    engine.add(Request(0, [1] * 9, 400, SamplingParams(frequency_penalty=0.5)))

    def pending_nodes():
        mx.export_to_dot(dot := io.StringIO(), arrays_in(engine.executor.runner.stores))
        return dot.getvalue().count("->")

    sizes = []
    for step in range(120):
        if step % 10 == 0:
            engine.add(Request(1 + step, [2] * 5, 14))
        engine.step()
        sizes.append(pending_nodes())
    assert max(sizes[60:]) <= max(sizes[:60]) < 100


@pytest.mark.long
def test_what_is_measured_above_the_estimate_shortens_the_context(tiny):
    plan = plan_for(tiny(**WIDE), {"memory.budget_gib": 0.346})
    usual = start(plan)[1].capacity
    overhead = plan.fit.overhead_bytes + 8 * MIB
    capacity = start(plan, lambda: Reading(overhead + mx.get_active_memory(), None))[1].capacity
    assert capacity.available_bytes <= usual.available_bytes - 8 * MIB
    assert capacity.max_model_len < usual.max_model_len
    with pytest.raises(DoesNotFit, match="As measured at start-up"):
        start(plan, lambda: Reading(plan.budget.bytes, None))


@pytest.mark.parametrize("family", ["dense", "hybrid", "mla"])
def test_an_engine_that_is_dropped_frees_its_weights(tiny, family):
    engine = engine_for(tiny(family), {"model.draft": str(tiny())} if family == "dense" else {})
    run(engine, requests(2))
    weights_bytes = engine.executor.allocator.weights_bytes
    model_bytes = parameter_bytes(engine.executor.runner.model)
    del engine
    gc.collect()
    assert mx.get_active_memory() <= weights_bytes - model_bytes


def test_a_restart_gives_the_draft_model_the_new_chunk_size(tiny):
    def steps_before_drafting(engine):
        engine.clock = lambda: 0.0
        engine.add(Request(0, [1] * 200, 40))
        steps = next(n for n in count() if len(engine.step()) > 1)
        engine.cancel(0)
        return steps

    def plan(chunk):
        draft = {"model.draft": str(tiny()), "model.lookup_tokens": 0}
        return plan_for(tiny(), draft | {"batch.mixed_prefill_step": chunk})

    engine, _ = start(plan(128))
    assert steps_before_drafting(engine) == 5
    engine, _ = restart_engine(
        engine, EngineConfig.from_plan(plan(32)), lambda: Reading(None, None)
    )
    assert steps_before_drafting(engine) == 10


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
@pytest.mark.long
def test_a_chat_grows_to_nine_tenths_of_a_context_that_the_budget_limits(tiny, family):
    """Every other completion is edited, as when a template strips the reasoning."""
    plan = plan_for(tiny(family, **WIDE), {"memory.budget_gib": 0.331})
    engine, engine_info = start(plan)
    history = []
    weights_bytes = engine.executor.allocator.weights_bytes
    assert 1000 < engine_info.capacity.max_model_len < 4096
    for turn in range(int(0.9 * engine_info.capacity.max_model_len) // 100):
        history += [turn] * 95
        request = Request(turn, [*history, 250, 251], 3, boundaries=(len(history),))
        outputs = run(engine, [request])[turn]
        assert len(request.prompt) - outputs[0].cached_tokens <= 102 + 15
        history += [250, 251, *tokens_of(outputs)] if turn % 2 else [252] * 5
    assert mx.get_peak_memory() - weights_bytes <= engine_info.capacity.available_bytes


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
@pytest.mark.long
def test_shared_pages_are_held_once(tiny, family):
    engine = engine_for(tiny(family, **WIDE), {"batch.parallel": 16})
    for number in range(16):
        engine.add(Request(number, [7] * 1030 + [number] * 5, 20))
    while engine.stats().running < 16 or not engine.step():
        engine.step()
    allocated_bytes = mx.get_active_memory() - engine.executor.allocator.weights_bytes
    stats = engine.stats()
    assert allocated_bytes <= stats.reserved_bytes + stats.prompt_cache_bytes + stats.padding_bytes
    assert allocated_bytes < 1.3 * (4 + 16 + 2) * 4 * MIB * (0.9 if family == "hybrid" else 1)


@pytest.mark.parametrize("late_bytes", [0, 64 * GIB])
def test_a_prompts_next_layer_waits_while_buffers_are_freed_late(tiny, monkeypatch, late_bytes):
    engine = engine_for(tiny())
    waits = []
    active = mx.get_active_memory
    monkeypatch.setattr(mx, "get_active_memory", lambda: active() + late_bytes)
    monkeypatch.setattr(mx, "synchronize", lambda: waits.append(1))
    run(engine, requests(1))
    assert len(waits) == (2 if late_bytes else 0)
