"""Pictures on the CUDA kernels: two-way attention in the pages, and shifted positions in graphs."""

import pytest

from launcher.engine.backends.cuda.paged_attention import PagedStore
from tests.support.cuda import assert_same_distributions, device, forced_token_params  # noqa: F401
from tests.support.plans import plan_for, run, start, with_kernels
from tests.support.vision_models import image_request, picture, write_vision_model

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("qwen3_vl", {}, {}),
        # This picture has more tokens than a tile of keys, and than a warp has queries.
        ("gemma4", {"sliding_window": 96}, {"default_output_length": 80}),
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
