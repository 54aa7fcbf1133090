"""The kernels of recurrent layers against mlx-lm's own code in float32."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import ArraysCache

from launcher.engine.backends.cuda import graph_runner
from launcher.engine.backends.cuda.recurrent import RecurrentStore
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from tests.support.cuda import device, relative_error  # noqa: F401
from tests.support.models import BASE, FAMILIES, build_model
from tests.support.rollback import GRAPHS, KERNELS, worst_error

pytestmark = pytest.mark.cuda


MIXERS = {
    "hybrid": ("linear_attn", {"linear_num_value_heads": 4, "linear_key_head_dim": 64}),
    "mamba2": ("mixer", {}),
}


@pytest.mark.parametrize("family", MIXERS)
def test_sequences_of_unequal_length_keep_their_own_state(family):
    name, changes = MIXERS[family]
    config = {**BASE, **FAMILIES[family], **changes}
    model, reference = (build_model(config, "bfloat16")[0] for _ in range(2))
    reference.set_dtype(mx.float32)
    store = RecurrentStore([infer_cache_layout(model, None, None).layers[0]] * 2)
    slots = [(0,), (1,), (2,)]
    caches = [ArraysCache(2) for _ in range(3)]
    for slot in slots:
        store.allocate(slot)
    for query_lens in ([70, 1, 2], [1, 1, 1], [2, 33, 1], [1, 1, 1]):
        forward_batch = ForwardBatch([0] * 3, query_lens, packed=True)
        x = mx.random.normal((sum(query_lens), 1, BASE["hidden_size"])).astype(mx.bfloat16)
        view = store.layer_caches(forward_batch, store.build_metadata(forward_batch, slots))[
            1
        ].cache
        actual = model.layers[0][name](x, None, view)
        mx.eval(actual)
        for cache, start, stop in zip(
            caches, forward_batch.query_start_loc, forward_batch.query_start_loc[1:], strict=False
        ):
            with mx.stream(mx.cpu):
                seq_input = x[start:stop].swapaxes(0, 1).astype(mx.float32)
                expected = reference.layers[0][name](seq_input, None, cache)[0]
                assert relative_error(actual[start:stop, 0], expected) < 0.03


@pytest.mark.parametrize(
    ("name", "fast"),
    [("gated delta", GRAPHS), ("mamba2", KERNELS), ("short convolution", KERNELS)],
    ids=["gated delta in graphs", "mamba2", "short convolution"],
)
def test_rejected_draft_tokens_leave_no_trace(tiny, tmp_path, name, fast, monkeypatch):
    monkeypatch.setattr(graph_runner, "padded_batch_size", lambda _: 16)  # one graph to compile
    assert worst_error(tiny, tmp_path, name, "float16", fast) < 0.02
