"""CUDA graphs against MLX's eager operations: on the GPU if there is one, else emulated."""

import shutil
import subprocess

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models.activations import swiglu
from mlx_lm.models.glm4_moe import group_expert_select

from launcher.engine.backends.cuda.graph import GraphCache, elementwise, layers, lowering
from launcher.engine.backends.cuda.graph.indices import Code, Index
from launcher.engine.backends.cuda.graph.lowering import lower
from launcher.engine.backends.cuda.graph.memory import lay_out, pin
from launcher.engine.backends.cuda.graph.tracing import trace
from launcher.engine.backends.cuda.kernel import Kernel
from tests.support.cuda import device, relative_error  # noqa: F401

pytestmark = pytest.mark.cuda


# Stands for a hand-written kernel such as a matmul, across which nothing can be fused.
COPY = Kernel("graph/fused", ["x", "out"], ["count"], 256, "copy_bytes(out, x, count);")


def opaque(x):
    """Copy `x` with a kernel that lowering cannot see into."""
    return COPY([x], [x.shape], [x.dtype], [x.nbytes], (x.nbytes // 4096 + 1, 1, 1))[0]


def normal(*shape, dtype=mx.float32, seed=0):
    array = mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)
    mx.eval(array)
    return array


def assert_replays(function, *arrays, tolerance=1e-5):
    """Check that a graph of `function` gives each array of the list that `function` returns."""
    graphs = GraphCache(
        lambda *a: mx.concatenate([y.flatten().astype(mx.float32) for y in function(*a)])
    )
    actual = graphs(*arrays)
    assert not graphs.fallback_reasons
    expected = function(*arrays)
    parts = mx.split(actual, np.cumsum([y.size for y in expected])[:-1].tolist())
    errors = [relative_error(part, y.flatten()) for part, y in zip(parts, expected, strict=True)]
    assert [number for number, distance in enumerate(errors) if not distance <= tolerance] == [], (
        errors
    )


def rope(x, offset, dims, traditional=False, freqs=None):
    base = 1e4 if freqs is None else None
    options = {"traditional": traditional, "base": base, "scale": 0.5, "freqs": freqs}
    return mx.fast.rope(x, dims, offset=offset, **options)


def test_arithmetic():
    def function(x, y):
        unary = (mx.exp, mx.expm1, mx.sin, mx.cos, mx.tanh, mx.erf, mx.floor, mx.ceil, mx.round)
        unary += (mx.abs, mx.sign, mx.negative, mx.square, mx.sigmoid, nn.gelu_approx, nn.softplus)
        positive = (mx.sqrt, mx.rsqrt, mx.log, mx.log2, mx.log10, mx.log1p, lambda a: a**y)
        binary = (mx.subtract, mx.divide, mx.maximum, mx.minimum, mx.remainder, mx.floor_divide)
        binary += (mx.less, mx.less_equal, mx.greater, mx.greater_equal, mx.not_equal)
        return [
            *(f(x) for f in unary),
            *(f(mx.abs(x)) for f in positive),
            *(f(x, y) for f in binary),
            mx.where(mx.logical_or(x > 1, mx.logical_and(x < 0, mx.logical_not(y > 0))), x, y),
            x + mx.arange(0.5, 4, 0.5),
        ]

    assert_replays(function, 2 * normal(3, 7), normal(7, seed=1))


def test_integers():
    def function(n, wide):
        bits = n.astype(mx.uint32) & 255
        return [
            *(n // 3, n % 3, n % -3, n**2, n == 4, (n * 9).astype(mx.int8), n.sum(), n.min()),
            *(bits >> 2, bits << 3, bits | 9, bits ^ 5, (n > 0).any(), mx.arange(9, -3, -2) * n),
            *(wide >> 33, (wide[1::2] - 2**40).astype(mx.int32), opaque(n).view(mx.int16)),
        ]

    assert_replays(
        function, mx.array([-7, -1, 0, 4, 9, 100]), 2**40 + mx.arange(6).astype(mx.int64)
    )


def test_views_joins_and_gathers():
    def function(x, indices):
        updated = x * 1
        updated[1:, :, 2:5] = x[:2, :, :3]
        picks = indices.reshape(3, 1, 1) % 6
        return [
            x.transpose(2, 0, 1).reshape(4, -1)[1::2, 3:],
            mx.broadcast_to(x[:, None, 1], (3, 5, 6)),
            *mx.split(x, [1, 4], axis=-1),
            opaque(x[1, 1:]),  # not aligned
            opaque(mx.contiguous(x[2])),
            mx.concatenate([x[:, :1], -x, x[:, 2:]], axis=1),
            updated,
            x.at[..., :4].multiply(1.5),
            x[indices],
            x[indices, indices],
            mx.take(x, indices, axis=2),
            mx.take_along_axis(x, picks, axis=2),
            mx.put_along_axis(x, picks, mx.array(9.0), axis=2),
        ]

    assert_replays(function, normal(3, 4, 6), mx.array([2, -1, 0]))


@pytest.mark.parametrize("width", [5, 70, 600])  # a thread, part of a block, more than a block
def test_reductions(width):
    weight = normal(width, seed=1)
    matrix = normal(4, width, seed=2)
    bias = normal(4, seed=3)

    def function(x):
        return [
            *(x.sum(-1), x.max((0, 2)), x.min(1), x.mean(), (1 + x / 99).prod(-1)),
            *(mx.softmax(x, -1), mx.argsort(mx.round(x), -1), mx.sort(mx.topk(x, 3))),
            *(mx.fast.rms_norm(x, norm_weight, 1e-3) for norm_weight in (weight, None)),
            mx.fast.layer_norm(x, weight, weight, 1e-3),
            *(x @ matrix.T, mx.addmm(bias, x, matrix.T, 2.0, 0.5), x @ x.swapaxes(1, 2)),
        ]

    assert_replays(function, normal(2, 3, width), tolerance=2e-3)  # cuBLAS may use tf32


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-4), (mx.bfloat16, 0.01)])
def test_rotary_embeddings(dtype, tolerance):
    periods = mx.array([1.0, 3.0, 40.0, float("inf")])

    def function(x, offsets):
        return [
            *(rope(x, offsets, dims, order) for dims in (8, 12) for order in (False, True)),
            rope(x, offsets, 8, freqs=periods),
            rope(x, 7, 12),
        ]

    x = normal(2, 3, 2, 12, dtype=dtype)
    assert_replays(function, x, mx.array([3, 500]), tolerance=tolerance)


def test_quantized_embeddings():
    formats = [(32, bits, "affine") for bits in (2, 3, 4, 5, 6, 8)]
    formats += [(32, 4, "mxfp4"), (32, 8, "mxfp8"), (16, 4, "nvfp4")]
    with mx.stream(mx.cpu):
        tables = [nn.QuantizedEmbedding(9, 64, *quantization) for quantization in formats]
        mx.eval(tables)
    assert_replays(lambda tokens: [table(tokens) for table in tables], mx.array([[8], [0], [3]]))


@pytest.mark.parametrize(("bits", "mode"), [(6, "affine"), (4, "mxfp4")])
def test_a_quantized_router_that_chooses_among_groups(bits, mode):
    bias = normal(40, seed=1) / 9
    with mx.stream(mx.cpu):
        router = nn.QuantizedLinear(64, 40, False, 32, bits, mode)
        mx.eval(router, bias)

    def weights(gates):
        chosen, scores = group_expert_select(gates, bias, 3, 5, 2, 2.5, True)
        return mx.put_along_axis(mx.zeros_like(gates), chosen, scores, -1)

    graphs = GraphCache(lambda x: weights(router(x)))
    x = normal(3, 1, 64)
    actual = graphs(x)
    assert not graphs.fallback_reasons
    with mx.stream(mx.cpu):  # on CUDA, MLX's quantized matmul would compile for a minute
        gates = router(x)
    assert relative_error(actual, weights(gates)) < 1e-4


def block(x, positions, weight):
    """A pre-norm block with normed heads and routed experts."""
    rows = len(x)
    projected = opaque(mx.fast.rms_norm(x, weight, 1e-5))
    q, k = (part.reshape(rows, 1, -1, 32).swapaxes(1, 2) for part in mx.split(projected, 2, -1))
    q, k = (rope(mx.fast.rms_norm(part, weight[:32], 1e-5), positions, 32) for part in (q, k))
    both = COPY([mx.depends(q, k)], [q.shape], [q.dtype], [q.nbytes], (1, 1, 1))[0]
    x = x + mx.tile(both.reshape(rows, 1, -1), 2)
    normed = opaque(mx.fast.rms_norm(x, weight, 1e-5))
    gates = mx.softmax(normed, -1, precise=True)
    chosen = opaque(mx.sort(mx.argpartition(gates, -4, -1)[..., -4:]))
    scores = mx.take_along_axis(gates, chosen, -1)
    experts = opaque(swiglu(normed[:, :, None], chosen[..., None] / 128).astype(x.dtype))
    return x + (experts * (scores / scores.sum(-1, keepdims=True))[..., None]).sum(-2)


def stack(depth):
    """Return a step that runs `depth` blocks."""
    weight = 1 + normal(128, seed=1) / 9
    mx.eval(weight)

    def step(x, positions):
        for _ in range(depth):
            x = block(x, positions, weight)
        return x[:, 0]

    return step


@pytest.mark.parametrize("fuse", [True, False])
def test_a_stack_of_blocks_with_new_arguments_at_each_step(fuse):
    step = stack(2)
    graphs = GraphCache(step, fuse)
    step_arguments = [
        (normal(3, 1, 128, seed=n), np.array([n, 9, 70 * n], np.int32)) for n in range(3)
    ]
    results = [
        graphs(*arguments) for arguments in step_arguments
    ]  # none is read before the last is sent
    assert not graphs.fallback_reasons
    for result, (x, positions) in zip(results, step_arguments, strict=True):
        assert relative_error(result, step(x, mx.array(positions))) < 1e-4


@pytest.mark.parametrize("rows", [1, 6])
def test_what_lies_between_two_kernels_is_one_launch_and_memory_does_not_grow_with_depth(rows):
    arguments = [mx.zeros((rows, 1, 128)), mx.zeros(rows, mx.int32)]
    shallow, deep = (lower(trace(stack(depth), arguments), fuse=True) for depth in (3, 9))
    assert [launch.kernel is COPY for launch in deep.launches] == [False, True] * 5 * 9 + [False]
    deep_kernels = {launch.kernel for launch in deep.launches}
    assert deep_kernels == {launch.kernel for launch in shallow.launches}
    assert lay_out(deep)[1] <= 1.2 * lay_out(shallow)[1]
    assert len(lower(trace(stack(3), arguments), fuse=False).launches) > 1.5 * len(shallow.launches)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs CUDA's compiler")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_121"])
def test_generated_kernels_compile_for_other_gpus(architecture, tmp_path):
    arguments = [mx.zeros((2, 1, 128), mx.bfloat16), mx.zeros(2, mx.int32)]
    kernels = list({launch.kernel for launch in lower(trace(stack(1), arguments), True).launches})
    headers = kernels[0].source().partition('extern "C"')[0]
    entries = [
        kernel.source().removeprefix(headers).replace("entry", f"k{id(kernel)}")
        for kernel in kernels
    ]
    (tmp_path / "all.cu").write_text(headers + "\n".join(entries))
    subprocess.run(["nvcc", "-cubin", f"-arch={architecture}", "all.cu"], cwd=tmp_path, check=True)


def test_a_launch_also_computes_the_ready_inputs_of_later_kernels():
    def step(x):
        first = opaque(x + 1)
        second = opaque(mx.depends(x * 2, first))
        return opaque(first - second)

    launches = lower(trace(step, [normal(8)]), fuse=True).launches
    assert [launch.kernel is COPY for launch in launches] == [False, True, True, False, True]
    assert_replays(lambda x: [step(x)], normal(8))


def test_a_long_chain_is_cut_into_several_launches():
    def function(x):
        for _ in range(600):
            x = x + 1
        return [x]

    assert_replays(function, normal(5)[1:])


def test_state_is_written_in_place_and_a_step_feeds_the_next():
    body = "*(int*)out = **(int**)table += *(int*)x;"
    add = Kernel("graph/fused", ["x", "table", "out"], [], 1, body)
    (state,) = pin([mx.zeros(64, mx.int32)])
    graphs = GraphCache(lambda x, table: add([x, table], [(1,)], [mx.int32], [], (1, 1, 1))[0])
    table = np.array([state.address])
    results = [mx.array([0])]
    assert graphs.get_or_capture(results[0], table)
    for _ in range(6):
        results.append(graphs(results[-1] + 1, table))
    assert [result.item() for result in results] == [0, 1, 3, 7, 15, 31, 63]


def test_weights_that_are_not_contiguous():
    weights = [normal(4, 6).T, normal(8)[::2], normal(3, 4)[1]]
    mx.eval(weights)
    assert_replays(lambda x: [x * weight for weight in weights], normal(4))


def test_a_step_that_cannot_be_lowered_still_runs_and_says_why_once(caplog):
    graphs = GraphCache(lambda x: mx.cumsum(x))
    assert graphs(np.array([1, 2, 3], np.int32)).tolist() == [1, 3, 6]
    assert not graphs.get_or_capture(mx.array([1, 2]))
    assert caplog.messages == [
        "A decode step runs slower, not as one CUDA graph, because it uses MLX's Scan."
    ]


@pytest.mark.parametrize("later", [1.0, 2.0, float("nan")])
def test_a_graph_that_differs_from_the_plain_step_is_turned_off(later, caplog):
    factors = [1.0]
    x = normal(2, 8)
    graphs = GraphCache(lambda x: x * factors[-1])
    assert graphs.get_or_capture(x)
    factors.append(later)
    graphs.check(lambda: [x])
    assert ("differ from the plain step's" in caplog.text) == (later != 1)
    assert bool(graphs.get_or_capture(x)) == (later == 1)
    assert mx.array_equal(graphs(x), x * later, equal_nan=True)


def check_stack():
    """Run the graph check on a stack of blocks, and return its reasons for falling back."""
    graphs = GraphCache(stack(2))
    arguments = [normal(4, 1, 128), np.array([0, 5, 60, 700], np.int32)]
    graphs.check(lambda: arguments)
    return graphs.fallback_reasons


def test_the_check_finds_a_wrong_rule(monkeypatch):
    assert check_stack() == []
    with monkeypatch.context() as patch:
        patch.setitem(elementwise._TEMPLATES, "Sigmoid", "1 / (1 + expf({}))")
        assert "differ" in check_stack()[0]

    def other_base(operation, *inputs):
        arguments = (*operation.arguments[:2], 5e5, operation.arguments[3])
        return layers.RULES["RoPE"](operation._replace(arguments=arguments), *inputs)

    monkeypatch.setitem(lowering._RULES, "RoPE", other_base)
    assert "differ" in check_stack()[0]


def test_the_check_passes_a_step_that_magnifies_rounding():
    def step(x):
        for _ in range(40):
            x = opaque(mx.sin(9 * mx.fast.rms_norm(x, None, 1e-5)))
        return x

    graphs = GraphCache(step)
    x = normal(4, 100)
    assert relative_error(graphs(x), step(x)) > 0.5
    graphs.check(lambda: [x])
    assert not graphs.fallback_reasons


@given(st.data())
def test_indices_divide_as_integers_do(data):
    small = st.integers(1, 24)
    index = Index(data.draw(small) - 1)
    values = {}
    number = index.offset
    for name in "abc":
        size = data.draw(small)
        factor = data.draw(small)
        values[name] = data.draw(st.integers(0, size - 1))
        index = index + Index.below(size, Code(name)) * factor
        number = number + values[name] * factor
    for _ in range(2):
        divisor = data.draw(small)
        part = data.draw(st.integers(0, 1))
        index = divmod(index, divisor)[part]
        number = divmod(number, divisor)[part]
        assert eval(index.code.text.replace("u", "").replace("/", "//"), values) == number
        assert number <= index.max_value
