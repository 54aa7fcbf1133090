"""An engine's prompt cache in memory that a server of several models has lent to it."""

import mlx.core as mx
import pytest

from launcher.engine.protocol.request import Request
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import GIB, MIB
from tests.support.plans import plan_for, run, start, tokens_of

WIDE = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128}  # 4 MiB a page
SETTINGS = {"model.lookup_tokens": 0, "batch.prefill_step": 16, "kv.max_context": 256}
PROMPTS = [[number + 1] * 20 for number in range(10)]
LOAN_BYTES = 64 * MIB


def tight_engine(model, gaps_bytes):
    """Start an engine with 20 MiB for requests. Its footprint is MLX's count, plus `gaps_bytes`."""
    ample = plan_for(model, SETTINGS | {"memory.budget_gib": 0.35}).fit
    budget_bytes = ample.budget_bytes - ample.available_bytes(256) + 20 * MIB
    plan = plan_for(model, SETTINGS | {"memory.budget_gib": budget_bytes / GIB})
    other_bytes = plan.budget.bytes - plan.fit.available_bytes(256) - plan.fit.weights_bytes
    other_bytes -= mx.get_active_memory()

    def read():
        mlx_bytes = mx.get_active_memory() + mx.get_cache_memory()
        return Reading(other_bytes + mlx_bytes + gaps_bytes[0] if is_started else None, None)

    is_started = False
    engine, _ = start(plan, read)
    is_started = True
    return engine, lambda: read().footprint_bytes - plan.budget.bytes


def ask_each(engine):
    """Send the prompts one after another, and return how many found their prefix in the cache."""
    requests = [Request(number, prompt, 1) for number, prompt in enumerate(PROMPTS)]
    return sum(bool(run(engine, [request])[request.id][0].cached_tokens) for request in requests)


@pytest.mark.e2e
@pytest.mark.parametrize("overlap", [False, True])
def test_a_loan_keeps_more_prompts_and_is_repaid_in_one_step(tiny, overlap):
    engine, excess_bytes = tight_engine(tiny(**WIDE), [0])
    engine.overlap = overlap
    expected = tokens_of(run(engine, [Request(20, [77] * 5, 12)])[20])
    assert (ask_each(engine), ask_each(engine)) == (0, 0)
    engine.loan_bytes = LOAN_BYTES
    ask_each(engine)
    assert ask_each(engine) == len(PROMPTS)
    assert 0 < excess_bytes() <= LOAN_BYTES

    engine.add(Request(20, [77] * 5, 12))
    outputs = engine.step() + engine.step() + engine.step()
    engine.loan_bytes = 0
    outputs += engine.step()
    assert excess_bytes() <= 0 < engine.scheduler.prompt_cache.bytes
    while engine.busy:
        outputs += engine.step()
    assert tokens_of(outputs) == expected


@pytest.mark.e2e
def test_the_whole_cache_goes_if_eviction_does_not_lower_the_footprint_enough(tiny):
    gaps_bytes = [0]
    engine, excess_bytes = tight_engine(tiny(**WIDE), gaps_bytes)
    engine.clock = lambda: 0.0  # so that no poll sees the gaps first
    engine.loan_bytes = LOAN_BYTES
    ask_each(engine)
    gaps_bytes[0] = 18 * MIB
    engine.loan_bytes = 0
    engine.step()
    assert excess_bytes() <= 0 == engine.scheduler.prompt_cache.bytes
