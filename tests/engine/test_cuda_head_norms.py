"""The head norms of a gated delta layer during prefill, against mlx-lm's code in float32."""

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta, qwen3_5

from launcher.engine.backends.cuda.head_norms import speed_up_head_norms
from launcher.engine.backends.cuda.tiling import MAX_GRAPH_TOKENS
from tests.support.cuda import device, relative_error  # noqa: F401
from tests.support.matmul import float32_copy, launches  # noqa: F401
from tests.support.models import BASE, FAMILIES, build_model

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("tokens", "kernels"), [(MAX_GRAPH_TOKENS + 3, 3), (4, 0)])
def test_a_long_pass_takes_one_launch_for_each_norm(tokens, kernels, launches):  # noqa: F811
    config = {**BASE, **FAMILIES["hybrid"], "linear_key_head_dim": 128}
    mixer = build_model(config, "bfloat16")[0].layers[0].linear_attn
    mixer.norm.weight = mx.random.uniform(0.5, 2, mixer.norm.weight.shape).astype(mx.bfloat16)
    mixer.norm.eps = 1e-4  # large enough to matter, so that the scale of q does too
    x = mx.random.normal((1, tokens, BASE["hidden_size"])).astype(mx.bfloat16)
    with mx.stream(mx.cpu):
        mx.eval(expected := float32_copy(mixer)(x.astype(mx.float32)))
    speed_up_head_norms(mixer)
    assert relative_error(mixer(x), expected) < 0.015
    assert len(launches) == kernels
    assert qwen3_5.normalize_qk is gated_delta.normalize_qk  # other models keep mlx-lm's
