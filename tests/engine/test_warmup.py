"""Only CUDA warms up, so here it is called by hand."""

import pytest

from launcher.engine.core.warmup import warm_up
from launcher.engine.protocol.request import Request
from tests.support.plans import engine_for, rows_of, run, tokens_of, watch
from tests.support.vision_models import write_vision_model


@pytest.mark.parametrize("overlap", [False, True])
def test_the_warm_up_meets_every_batch_size_and_leaves_nothing_behind(tiny, overlap):
    engine = engine_for(tiny(), {"batch.parallel": 5})
    request = Request(0, [1, 2, 3], 6)
    engine.overlap = overlap
    expected = tokens_of(run(engine, [request])[0])
    steps = watch(engine)
    warm_up(engine)
    stats = engine.stats()
    assert {len(rows_of(step)) for step in steps} - {0} == {1, 2, 3, 4, 5}
    assert not (engine.busy or stats.reserved_bytes or stats.prompt_cache_bytes or stats.counts)
    assert tokens_of(run(engine, [request])[0]) == expected


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_the_warm_up_encodes_and_prefills_the_largest_picture(tmp_path, family):
    settings = {"batch.parallel": 1, "batch.prefill_step": 64, "media.max_pixels": 2**12}
    engine = engine_for(write_vision_model(tmp_path, family), settings)
    vision = engine.scheduler.capacity.costs.model_spec.vision
    steps = watch(engine)
    warm_up(engine)
    parts = [part for step in steps for seq in step.scheduled_seqs for part in seq.images]
    assert max(part.item.length for part in parts) == vision.max_tokens
    assert not (engine.busy or engine.stats().counts)
