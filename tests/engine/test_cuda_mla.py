"""MLA's kernels against float32, and the launches of its families' decode steps."""

import shutil
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map
from mlx_lm.models import deepseek_v3
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache
from mlx_lm.models.mla import MultiLinear

from launcher.engine.backends.cuda import expanded_attention, latent_attention
from launcher.engine.backends.cuda.graph.graph_cache import GraphCache
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.cuda.latent_attention import LatentStore
from launcher.engine.backends.cuda.linear import speed_up_linears
from launcher.engine.backends.registry import backends_for
from launcher.engine.model.cache_adapters import route_attention
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.patches import mla
from launcher.engine.model.runner import ModelRunner
from launcher.engine.model.weights import cast
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.sizing import skeleton
from launcher.memory.model_spec import FULL_ATTENTION
from launcher.settings.schema import FastPathSettings
from tests.support.cuda import build, device, relative_error, use_device  # noqa: F401
from tests.support.matmul import float32_copy, launches, prepare  # noqa: F401

pytestmark = pytest.mark.cuda


def latent_layer(latent_size, rope_size, dtype=mx.bfloat16):
    heads = (Heads(1, size, dtype) for size in (latent_size, rope_size))
    return LayerCacheSpec("latent", FULL_ATTENTION, *heads, view="mla")


def reference_attention(queries, rope_queries, latent, rope_keys, scale):
    """Attend from a sequence's last tokens, `[tokens, heads, size]`, to all, `[tokens, size]`."""
    scores = scale * queries @ latent.T + rope_queries @ rope_keys.T
    positions = mx.arange(len(latent))
    visible = positions <= positions[-len(queries) :, None, None]
    return mx.softmax(mx.where(visible, scores, -mx.inf), axis=-1) @ latent


@pytest.mark.parametrize(
    ("sizes", "num_heads", "dtype", "multiprocessors", "passes"),
    [
        ((512, 64), 20, mx.bfloat16, 132, [[4, 1], [1, 1]]),  # GLM's, with keys split
        ((64, 48), 3, mx.float16, 1, [[270, 33], [1, 1], [3, 12]]),  # over a page's end
        ((32, 16), 40, mx.bfloat16, 48, [[35, 1], [1, 1]]),
    ],
    ids=str,
)
def test_latent_attention(sizes, num_heads, dtype, multiprocessors, passes, monkeypatch):
    use_device(monkeypatch, multiprocessors)
    mx.random.seed(0)
    store = LatentStore([latent_layer(*sizes, dtype)] * 2)
    tables = [(5, 2), (3,)]
    for table in tables:
        store.allocate(table)
    history = [[mx.zeros((0, size)) for size in sizes] for _ in tables]
    scale = 2 / sizes[0] ** 0.5
    for query_lens in passes:
        batch = ForwardBatch([len(latent) for latent, _ in history], query_lens, packed=True)
        view = store.layer_caches(batch, store.build_metadata(batch, tables))[1].cache
        keys, queries = (
            [mx.random.normal((sum(query_lens), heads, 1, size)).astype(dtype) for size in sizes]
            for heads in (1, num_heads)
        )
        queries[1] /= 4
        actual = view.attend(view.write(*keys), *queries, scale)
        for index, seq_history in enumerate(history):
            rows = slice(*batch.query_start_loc[index : index + 2])
            seq_history[:] = (
                mx.concatenate([old, new[rows, 0, 0]])
                for old, new in zip(seq_history, keys, strict=True)
            )
            seq_queries = (x[rows, :, 0].astype(mx.float32) for x in queries)
            expected = reference_attention(*seq_queries, *seq_history, scale)
            assert relative_error(actual[rows, :, 0], expected) < 0.006


def test_a_long_chunk_is_expanded_a_few_heads_at_a_time(launches, monkeypatch):  # noqa: F811
    use_device(monkeypatch, 1)
    monkeypatch.setattr(expanded_attention, "MIN_TOKENS", 64)
    sizes = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "kv_lora_rank": 256}
    args = deepseek_v3.ModelArgs(hidden_size=64, num_attention_heads=5, q_lora_rank=32, **sizes)
    attention = deepseek_v3.DeepseekV3Attention(args)
    attention.q_b_proj.weight *= 8  # so that the scores matter
    attention.set_dtype(mx.bfloat16)
    reference, cache = float32_copy(attention), KVCache()
    mla.route(nn.Sequential(attention))
    route_attention(attention)
    store = LatentStore([latent_layer(256, 32)] * 2)
    store.allocate((4, 1))
    # The groups shrink as the context grows, until the absorbed form takes over.
    for num_tokens, num_groups in ((160, 1), (100, 5), (64, 0)):
        batch = ForwardBatch([cache.offset], [num_tokens], packed=True)
        view = store.layer_caches(batch, store.build_metadata(batch, [(4, 1)]))[1].cache
        x = mx.random.normal((num_tokens, 1, 64)).astype(mx.bfloat16)
        launches.clear()
        mx.eval(actual := attention(x, None, view))
        assert sum("pack_pages" in kernel.definition for kernel in launches) == num_groups
        mask = create_causal_mask(num_tokens, cache.offset)
        expected = reference(x.swapaxes(0, 1).astype(mx.float32), mask, cache)
        assert relative_error(actual[:, 0], expected[0]) < 0.02


@pytest.mark.parametrize("max_partial_bytes", [0, 2**20])  # with one split, and with several
def test_a_padding_row_gets_zeros(max_partial_bytes, monkeypatch):
    monkeypatch.setattr(latent_attention, "_MAX_PARTIAL_BYTES", max_partial_bytes)
    use_device(monkeypatch, 1)
    store = LatentStore([latent_layer(32, 16)])
    store.allocate([0])
    table = store.build_metadata(ForwardBatch([0, 0], [1, 0], packed=True), [(0,), ()])
    view = store.layer_caches(ForwardBatch([], [1, 1], packed=True), table)[0].cache
    keys, queries = (
        [mx.ones((2, heads, 1, size), mx.bfloat16) for size in (32, 16)] for heads in (1, 40)
    )
    output = view.attend(view.write(*keys), *queries, 2 / 32**0.5)
    assert (output[0] == 1).all() and (output[1] == 0).all()


@pytest.mark.parametrize(("weight_format", "tokens"), [(("affine", 4, 64), (1, 9)), (None, (70,))])
def test_each_head_has_its_own_matrix(weight_format, tokens, launches):  # noqa: F811
    layer = prepare(MultiLinear(192, 40, 3), weight_format)
    reference = float32_copy(layer)
    speed_up_linears(layer, mx.bfloat16)
    for num_tokens in tokens:
        x = mx.random.normal((num_tokens, 3, 1, 192)).astype(mx.bfloat16)
        assert relative_error(layer(x), reference(x)) < 0.008
    assert len(launches) == len(tokens)


def moe_block(**routing):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
    block = deepseek_v3.DeepseekV3MoE(deepseek_v3.ModelArgs(**sizes, **routing))
    block.gate.weight = mx.random.normal(block.gate.weight.shape) / 8
    block.set_dtype(mx.bfloat16)
    block.gate.e_score_correction_bias = mx.random.normal(block.gate.weight.shape[:1]) / 4 - 0.3
    return block


@pytest.mark.parametrize(
    "routing",
    [
        {"n_routed_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": False},
        {"n_routed_experts": 72, "num_experts_per_tok": 5, "n_group": 6, "topk_group": 2},
    ],
    ids=["plain", "in groups"],
)
def test_a_sigmoid_router_also_groups_its_choices(routing, launches):  # noqa: F811
    block = moe_block(**routing)
    reference = float32_copy(block)
    speed_up_linears(block, mx.bfloat16)
    x = mx.random.normal((3, 1, 64)).astype(mx.bfloat16)
    assert relative_error(block(x), reference(x)) < 0.015
    assert len(launches) == 4  # the logits, the routing, and the experts' two matmuls


def test_a_router_that_computes_something_else_is_left_alone(monkeypatch):
    select = deepseek_v3.group_expert_select
    monkeypatch.setattr(deepseek_v3, "group_expert_select", lambda x, *rest: select(2 * x, *rest))
    block = moe_block(n_routed_experts=8, num_experts_per_tok=3)
    speed_up_linears(block, mx.bfloat16)
    assert type(block.gate) is deepseek_v3.MoEGate


# The published widths, with few layers and a small vocabulary. GLM's are mlx-lm's defaults.
_LARGE = {
    "vocab_size": 1024,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
REAL_SHAPES = {
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite", "vocab_size": 1024, "num_hidden_layers": 3},
    "DeepSeek-V3": {
        **_LARGE,
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
    },
    "Mistral Small 4": {
        **_LARGE,
        "model_type": "mistral4",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "kv_lora_rank": 256,
        "q_lora_rank": 1024,
        "qk_nope_head_dim": 64,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 1048576,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 128.0,
            "llama_4_scaling_beta": 0.1,
            "original_max_position_embeddings": 8192,
        },
    },
}


def decode_launches(config, batch_size, monkeypatch):
    """Lower a 4-bit model's decode step, and return the launches. The weights take no memory."""
    programs = []

    def zeros(_kernel, _inputs, shapes, dtypes, *_):
        return list(map(mx.zeros, shapes, dtypes))

    def lower(graphs, *arguments, **static_args):
        programs.append(graphs._lower(arguments, static_args))

    monkeypatch.setattr(Kernel, "__call__", zeros)
    monkeypatch.setattr(GraphCache, "get_or_capture", lower)
    model = skeleton.from_config(config | {"quantization": {"bits": 4, "group_size": 64}})
    cast(model, "bfloat16")

    def hollow(array):
        """Keep a matrix's shape, and store one number of it."""
        return mx.broadcast_to(mx.array(1, array.dtype), array.shape)

    model.update(tree_map(hollow, model.parameters()))
    mx.eval(model.parameters())
    backends = backends_for(FastPathSettings())
    runner = ModelRunner(model, infer_cache_layout(model, None, None), backends)
    runner.stores[0].allocate([0])
    seqs = [ScheduledSeq([0], 0, {FULL_ATTENTION: (0,)}, True)] * batch_size
    runner.graph_runner.prepare(runner.graph_pass(mx.zeros(batch_size), seqs, batch_size))
    return programs[0].launches


@pytest.mark.parametrize("name", REAL_SHAPES)
def test_a_real_shape_decodes_in_one_graph_with_every_matrix_on_a_kernel(name, monkeypatch):
    config = REAL_SHAPES[name]
    step = decode_launches(config, 1, monkeypatch)
    generated = [launch for launch in step if launch.call is None]
    constants = [place.buffer for launch in generated for place in launch.places]
    assert max(buffer.nbytes for buffer in constants if buffer.constant is not None) < 2**15
    kinds = Counter(launch.kernel.headers[-1].stem for launch in step)
    assert kinds["latent_attention"] == 2 * config["num_hidden_layers"]
    assert kinds["moe_router"] == 2
    assert len(step) <= 20 * config["num_hidden_layers"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_widest_kernels_build_for_a_gb10_without_spills(tmp_path):
    layer = latent_layer(512, 64)
    tilings = [latent_attention._tiling(512, num_queries) for num_queries in (20, 999)]
    kernels = [latent_attention._attend_kernel(layer, 20, tiling, 0.1) for tiling in tilings]
    assert max(kernel.shared_bytes for kernel in kernels) <= 99 * 1024
    build(kernels, tmp_path, "-arch=sm_121", "-Xptxas=-warn-lmem-usage,-Werror")
