"""Routing and grouped matmuls against mlx-lm's MoE blocks: on a GPU, or in an emulator."""

from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gpt_oss, qwen3_moe, qwen3_next
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear, SwitchMLP

from launcher.engine.backends.cuda.linear import speed_up_linears
from launcher.engine.backends.cuda.moe_router import group_by_expert, route
from tests.support.cuda import device, relative_error  # noqa: F401
from tests.support.matmul import float32_copy, launches, prepare  # noqa: F401

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.cuda]
TOLERANCE = 0.015  # relative to float32, in norm
FOUR_BITS = ("affine", 4, 32)
WIDTH = 64
EXPERTS = 6


def on_cpu(module, *args):
    """Run a module on the CPU in float32. On a GPU, MLX's expert matmuls take long to compile."""
    mx.disable_compile()
    with mx.stream(mx.cpu):
        result = module(
            *(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array for array in args)
        )
        mx.eval(result)
    return result


def assert_groups(groups):
    """Check that every choice is in exactly one group of its expert, and no group is spare."""
    choices = np.array(groups.choices).ravel()
    table = np.array(groups.table)
    filled = [(expert, numbers[:count]) for expert, count, *numbers in table.tolist() if count]
    assert all((choices[numbers] == expert).all() for expert, numbers in filled)
    assert sorted(n for _, numbers in filled for n in numbers) == list(range(choices.size))
    assert len(filled) == np.ceil(np.bincount(choices) / groups.rows).sum()


@pytest.mark.parametrize(("tokens", "renormalized"), [(1, True), (40, False), (70, True)])
@pytest.mark.parametrize(("experts", "chosen", "dtype"), [(70, 8, mx.bfloat16), (4, 4, mx.float16)])
def test_routing(tokens, renormalized, experts, chosen, dtype):
    logits = (mx.random.normal((tokens, experts)) * 3).astype(dtype)
    groups, scores = route(logits, chosen, renormalized)
    wide = np.array(logits.astype(mx.float32))
    best = np.argsort(wide, kind="stable")[:, : -chosen - 1 : -1]
    assert np.array_equal(groups.choices, best)
    weights = np.exp(np.take_along_axis(wide, best, -1))
    weights /= (weights if renormalized else np.exp(wide)).sum(-1, keepdims=True)
    assert relative_error(scores, mx.array(weights)) < 0.004
    assert_groups(groups)


def test_logits_that_are_not_numbers_still_choose_experts_that_exist():
    logits = mx.array([[np.nan] * 4, [-np.nan] * 4, [-np.inf] * 4], mx.float16)
    assert route(logits, 4, True)[0].choices.tolist() == [[3, 2, 1, 0]] * 3


@pytest.mark.parametrize(
    "counts", [[20, 0, 0, 0, 0, 0], [9, 1, 9, 1, 1, 1], [65, 65, 1, 1, 1, 1100]]
)
def test_any_routing_fits_the_table(counts):
    choices = np.random.default_rng(0).permutation(np.repeat(np.arange(EXPERTS), counts))
    assert_groups(group_by_expert(mx.array(choices, mx.uint32), EXPERTS))


def block_of(family, normalized=True):
    sizes = SimpleNamespace(
        hidden_size=WIDTH,
        num_experts_per_tok=2,
        norm_topk_prob=normalized,
        shared_expert_intermediate_size=32,
        **dict.fromkeys(("num_experts", "num_local_experts"), EXPERTS),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 96),
    )
    block = family(sizes)
    for layer in block.modules():
        if isinstance(layer, SwitchLinear) and "bias" in layer:
            layer.bias = mx.random.normal(layer.bias.shape)
    return block


def tokens_with_stable_routing(reference, count):
    """Return tokens whose choice of experts cannot be changed by 16-bit rounding."""
    x = (4 * mx.random.normal((2 * count + 8, 1, WIDTH))).astype(mx.bfloat16)
    logits = np.sort(on_cpu(reference.get("gate") or reference.router, x)[:, 0])
    return x[mx.array(np.argsort(logits[:, -3] - logits[:, -2])[:count])]


@pytest.mark.parametrize(
    ("family", "normalized", "weight_format", "launched"),
    [
        (qwen3_moe.Qwen3MoeSparseMoeBlock, True, FOUR_BITS, 4),
        (qwen3_moe.Qwen3MoeSparseMoeBlock, False, None, 4),
        (qwen3_next.Qwen3NextSparseMoeBlock, True, FOUR_BITS, 7),
        (gpt_oss.MLPBlock, True, ("mxfp4", 4, 32), 4),
    ],
)
def test_blocks_of_experts(family, normalized, weight_format, launched, launches):  # noqa: F811
    block = prepare(block_of(family, normalized), weight_format)
    reference = float32_copy(block)
    speed_up_linears(block, mx.bfloat16)
    for tokens in (150, 60, 12, 1):
        launches.clear()
        x = tokens_with_stable_routing(reference, tokens)
        x = x.swapaxes(0, 1) if tokens == 60 else x
        assert relative_error(block(x), on_cpu(reference, x)) < TOLERANCE
    assert len(launches) == launched
    assert "choose_experts" in launches[1].definition


class Scaled(qwen3_moe.Qwen3MoeSparseMoeBlock):
    def __call__(self, x):
        return 2.5 * super().__call__(x)


class Sigmoid(qwen3_moe.Qwen3MoeSparseMoeBlock):
    def __call__(self, x):
        scores = mx.sigmoid(self.gate(x))
        best = mx.argsort(scores)[..., -2:]
        return (self.switch_mlp(x, best) * mx.take_along_axis(scores, best, -1)[..., None]).sum(-2)


@pytest.mark.parametrize("family", [Scaled, Sigmoid])
def test_another_router_keeps_its_own_code(family, launches):  # noqa: F811
    block = prepare(block_of(family), FOUR_BITS)
    reference = float32_copy(block)
    speed_up_linears(block)
    x = tokens_with_stable_routing(reference, 5)
    assert relative_error(block(x), on_cpu(reference, x)) < TOLERANCE
    assert len(launches) == 4
    assert not any("choose_experts" in kernel.definition for kernel in launches)


@pytest.mark.parametrize("tokens", [2, 140])
def test_experts_with_many_inputs(tokens):
    mlp = prepare(SwitchGLU(1120, 32, 3), ("mxfp4", 4, 32))
    x = mx.random.normal((tokens, 1, 1120)).astype(mx.bfloat16)
    chosen = mx.random.randint(0, 3, (tokens, 1, 1)).astype(mx.uint32)
    expected = on_cpu(float32_copy(mlp), x, chosen)
    speed_up_linears(mlp, mx.bfloat16)
    assert relative_error(mlp(x, chosen), expected) < TOLERANCE


def mixed_widths():
    mlp = prepare(SwitchGLU(WIDTH, 96, EXPERTS), None)
    for name, bits in (("gate_proj", 3), ("up_proj", 5), ("down_proj", 6)):
        mlp[name] = prepare(mlp[name], ("affine", bits, 32))
    return mlp


@pytest.mark.parametrize("tokens", [3, 40])  # mlx-lm sorts many tokens by expert first
@pytest.mark.parametrize(
    "build", [mixed_widths, lambda: prepare(SwitchMLP(WIDTH, 96, EXPERTS, nn.ReLU()), FOUR_BITS)]
)
def test_experts_that_cannot_be_fused(build, tokens):
    mlp = build()
    x = mx.random.normal((tokens, 1, WIDTH)).astype(mx.bfloat16)
    chosen = mx.random.randint(0, EXPERTS, (tokens, 1, 2)).astype(mx.uint32)
    expected = on_cpu(float32_copy(mlp), x, chosen)
    speed_up_linears(mlp)
    assert relative_error(mlp(x, chosen), expected) < TOLERANCE


@pytest.mark.parametrize(("width", "dtype"), [(64, mx.bfloat16), (48, mx.float32)])  # 48: no kernel
def test_a_scale_for_each_expert_and_inputs_that_broadcast(width, dtype):
    layer = SwitchLinear(width, 24, 3)
    layer.weight *= mx.array([0.01, 1, 50]).reshape(3, 1, 1)
    reference = float32_copy(layer)
    layer = prepare(layer, ("nvfp4", 4, 16), global_scale=True)
    x = mx.random.normal((2, 1, 3, width)).astype(dtype)
    chosen = mx.array([2, 0, 1])
    expected = on_cpu(float32_copy(layer), x, chosen)
    unquantized = on_cpu(reference, x, chosen)
    speed_up_linears(layer, mx.bfloat16)
    assert relative_error(layer(x, chosen), expected) < TOLERANCE
    assert relative_error(expected, unquantized) < 0.15
