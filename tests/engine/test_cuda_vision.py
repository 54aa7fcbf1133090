"""Pictures on the CUDA kernels: two-way attention in the pages, and shifted positions in graphs."""

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda.paged_attention import PagedStore
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.memory.model_spec import KVCacheGroup
from tests.support.cuda import (  # noqa: F401
    assert_same_distributions,
    device,
    forced_token_params,
    relative_error,
)
from tests.support.plans import plan_for, run, start, with_kernels
from tests.support.vision_models import image_request, picture, write_vision_model

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("qwen3_vl", {}, {}),
        pytest.param(
            "gemma4", {"sliding_window": 96}, {"default_output_length": 80}, marks=pytest.mark.slow
        ),
    ],
)
def test_answers_equal_the_portable_backends(tmp_path, family, text, vision):
    folder = write_vision_model(tmp_path, family, "bfloat16", text=text, vision=vision)
    if family == "gemma4":
        (folder / "preprocessor_config.json").unlink()
    settings = {"fast.cpu_kernels": False, "model.dtype": "bfloat16", "batch.parallel": 1}
    plan = plan_for(folder, settings | {"model.lookup_tokens": 0})
    layout = plan.fit.model_spec.vision.layout
    parts = "What does this screenshot show? ", picture(layout, 0), "?"
    request = image_request(0, folder, layout, *parts, sampling=forced_token_params())
    engine, _ = start(with_kernels(plan))
    runner = engine.executor.runner
    assert runner.graph_runner and all(isinstance(store, PagedStore) for store in runner.stores)
    assert_same_distributions(run(engine, [request])[0], run(start(plan)[0], [request])[0])


@pytest.mark.parametrize(("size", "window"), [(64, 0), (64, 50), (512, 50)])
def test_a_pictures_tokens_see_ahead_within_the_window(size, window):
    heads = Heads(1, size, mx.bfloat16)
    store = PagedStore([LayerCacheSpec("attention", KVCacheGroup(window=window), heads, heads)])
    store.allocate((0,))
    context_len = 45
    length = context_len + 70
    mx.random.seed(0)
    q, k, v = (mx.random.normal((1, n, length, size)).astype(mx.bfloat16) for n in (2, 1, 1))
    for first, stop in ((0, context_len), (context_len, length)):
        batch = ForwardBatch([first], [stop - first], packed=False, bidirectional="all")
        (layer_cache,) = store.layer_caches(batch, store.build_metadata(batch, [(0,)]))
        view = layer_cache.cache
        written = view.write(k[:, :, first:stop], v[:, :, first:stop])
        mx.eval(written)
    actual = view.attend(written, q[:, :, context_len:], 0.1, view.make_mask(70), None)

    mask = mx.arange(length) > mx.arange(context_len, length)[:, None] - (window or length)
    wide = [array.astype(mx.float32) for array in (q[:, :, context_len:], k, v)]
    expected = mx.fast.scaled_dot_product_attention(*wide, scale=0.1, mask=mask)
    assert relative_error(actual, expected) < 0.01
