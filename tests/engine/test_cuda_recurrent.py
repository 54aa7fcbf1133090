"""The kernels of recurrent layers against mlx-lm's own code in float32."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import ArraysCache

from launcher.engine.backends.cuda.recurrent import RecurrentStore
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from tests.support.cuda import device, error  # noqa: F401
from tests.support.models import BASE, FAMILIES, build_model

pytestmark = pytest.mark.cuda


MIXERS = {
    "hybrid": ("linear_attn", {"linear_num_value_heads": 4, "linear_key_head_dim": 64}),
    "mamba2": ("mixer", {}),
}


@pytest.mark.parametrize("family", MIXERS)
def test_rows_of_unequal_length_keep_their_own_state(family):
    name, changes = MIXERS[family]
    config = {**BASE, **FAMILIES[family], **changes}
    model, plain = (build_model(config, "bfloat16")[0] for _ in range(2))
    plain.set_dtype(mx.float32)
    store = RecurrentStore([infer_cache_layout(model, None, None).layers[0]] * 2)
    slots, caches = [(0,), (1,), (2,)], [ArraysCache(2) for _ in range(3)]
    for slot in slots:
        store.allocate(slot)
    for counts in ([70, 1, 2], [1, 1, 1], [2, 33, 1], [1, 1, 1]):
        layout = ForwardBatch([0] * 3, counts, packed=True)
        x = mx.random.normal((sum(counts), 1, BASE["hidden_size"])).astype(mx.bfloat16)
        view = store.layer_caches(layout, store.build_metadata(layout, slots))[1].cache
        actual = model.layers[0][name](x, None, view)
        mx.eval(actual)
        for cache, start, stop in zip(
            caches, layout.query_start_loc, layout.query_start_loc[1:], strict=False
        ):
            with mx.stream(mx.cpu):
                own = x[start:stop].swapaxes(0, 1).astype(mx.float32)
                expected = plain.layers[0][name](own, None, cache)[0]
                assert error(actual[start:stop, 0], expected) < 0.03
