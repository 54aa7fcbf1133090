"""The prefill of a gated delta layer on its own kernels, against mlx-lm's code in float32."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import ArraysCache

from launcher.engine.backends.cuda import gated_delta
from launcher.engine.backends.cuda.recurrent import RecurrentStore
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from tests.support.cuda import device, relative_error  # noqa: F401
from tests.support.matmul import launches  # noqa: F401
from tests.support.models import BASE, FAMILIES, build_model

pytestmark = pytest.mark.cuda

QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "num_experts": 0,
    "num_experts_per_tok": 0,
    "decoder_sparse_step": 1,
    "shared_expert_intermediate_size": 0,
    "moe_intermediate_size": 0,
    "mlp_only_layers": [],
    "partial_rotary_factor": 0.5,
    "rope_theta": 10000,
}


@pytest.mark.parametrize("changes", [{}, QWEN3_NEXT], ids=["qwen3_5", "qwen3_next"])
def test_long_and_short_passes_continue_each_other(changes, launches):  # noqa: F811
    sizes = {"linear_num_value_heads": 4, "linear_key_head_dim": 64}
    config = {**BASE, **FAMILIES["hybrid"], **sizes, **changes}
    models = [build_model(config, "bfloat16")[0] for _ in range(2)]
    mixer, reference = (model.layers[0].linear_attn for model in models)
    mixer.norm.weight = mx.random.uniform(0.5, 2, mixer.norm.weight.shape).astype(mx.bfloat16)
    reference.norm.weight = mixer.norm.weight
    mixer.norm.eps = reference.norm.eps = 1e-4  # large enough that the scale of q matters
    reference.set_dtype(mx.float32)
    store = RecurrentStore([infer_cache_layout(models[0], None, None).layers[0]] * 2)
    gated_delta.speed_up_gated_delta(mixer)
    slots = [(0,), (1,), (2,)]
    caches = [ArraysCache(2) for _ in slots]
    for slot in slots:
        store.allocate(slot)
    for query_lens, is_long in (([3, 2, 1], False), ([1, 97, 34], True), ([2, 1, 3], False)):
        batch = ForwardBatch([0] * len(slots), query_lens, packed=True)
        x = mx.random.normal((sum(query_lens), 1, BASE["hidden_size"])).astype(mx.bfloat16)
        view = store.layer_caches(batch, store.build_metadata(batch, slots))[1].cache
        launches.clear()
        mx.eval(actual := mixer(x, None, view))
        assert (gated_delta._convolve_kernel(store.recurrence) in launches) == is_long
        starts = batch.query_start_loc
        for cache, start, stop in zip(caches, starts, starts[1:], strict=False):
            with mx.stream(mx.cpu):
                expected = reference(x[start:stop].swapaxes(0, 1).astype(mx.float32), None, cache)
                assert relative_error(actual[start:stop, 0], expected[0]) < 0.03
