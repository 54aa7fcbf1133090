"""Each CPU kernel against plain arithmetic. The builds are cached in the user's cache folder."""

import ctypes
import os
import platform
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from launcher.engine.backends.cpu import kernel, matmul, operations, sampler
from launcher.engine.backends.cpu.attention import CpuPageStore
from launcher.engine.backends.cpu.dense_attention import dense_attention
from launcher.engine.backends.cpu.linear import speed_up_linears
from launcher.engine.backends.cpu.matmul import Matmul, Matrix
from launcher.engine.backends.kernel_check import stores
from launcher.engine.backends.kernel_check.error_report import to_host
from launcher.engine.backends.pattern_match import random_values
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec, Quantization
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.request import SamplingParams
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.hardware import kernel_build
from launcher.memory.model_spec import KVCacheGroup, count_pages
from tests.support.sampling import Row, assert_sampled_as_by_a_sort, sample_rows, varied_rows

pytestmark = [pytest.mark.e2e, pytest.mark.linux]

IS_X86 = platform.machine() == "x86_64"
FORMATS = [
    *(("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8)),
    *(("affine", 4, 32), ("affine", 8, 128), ("mxfp4", 4, 32), None),
]


def use_library(library, monkeypatch):
    monkeypatch.setattr(kernel, "library", lambda: library)
    kernel.kernel_for.cache_clear()
    matmul._kernel.cache_clear()
    kernel.load(3)


@pytest.fixture(autouse=True, params=["native", *(["haswell"] if IS_X86 else [])])
def instructions(request, monkeypatch):
    """Run each test on this CPU's best instructions, and on AVX2."""
    monkeypatch.setenv("CXX", "g++")
    target = [] if request.param == "native" else [f"-march={request.param}"]
    if request.param not in LIBRARIES:
        LIBRARIES[request.param] = ctypes.CDLL(str(kernel_build.build_kernels(target)))
    use_library(LIBRARIES[request.param], monkeypatch)


LIBRARIES = {}


def random(seed, *shape, dtype=mx.float32):
    return mx.array(random_values(seed, *shape)).astype(dtype)


def error(actual, expected):
    actual, expected = (to_host(x) if isinstance(x, mx.array) else x for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def linear(form, dtype, inputs=2432, outputs=45):
    """Return a layer with a ragged last panel and chunk, and its weights as floats."""
    mx.random.seed(0)
    layer = nn.Linear(inputs if form else inputs + 3, outputs)
    layer.set_dtype(dtype)
    if not form:
        return layer, to_host(layer.weight)
    mode, bits, group_size = form
    layer = layer.to_quantized(group_size, bits, mode)
    arrays = layer.weight, layer.scales, layer.get("biases")
    return layer, to_host(mx.dequantize(*arrays, group_size, bits, mode))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_matmul_is_right_and_the_same_in_any_batch(form, dtype):
    layer, weight = linear(form, dtype)
    product = Matmul([Matrix.from_layer(layer)])
    x = random(0, 143, weight.shape[1], dtype=dtype)
    (y,) = product(x)
    tolerance = 1e-6 if not form and dtype == mx.float32 else 0.01
    assert y.dtype == dtype
    assert error(y, to_host(x) @ weight.T + to_host(layer.bias)) < tolerance
    for num_rows in (1, 2, 7):
        assert mx.array_equal(product(x[:num_rows])[0], y[:num_rows])


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_an_outlier_does_not_cost_its_group_precision(bits):
    layer, weight = linear(("affine", bits, 64), mx.float32, 64)
    x = random_values(0, 64, 64) + np.diag(np.float32([200, -200] * 32))
    errors = to_host(Matmul([Matrix.from_layer(layer)])(mx.array(x))[0] - layer.bias) - x @ weight.T
    assert np.linalg.norm(errors) < 0.01 * np.linalg.norm(random_values(0, 64, 64) @ weight.T)


def test_8_bit_products_do_not_saturate():
    layer, _ = linear(("affine", 8, 64), mx.float32, 64, 8)
    layer.weight = mx.array(np.array([[0], [2**32 - 1]] * 4, np.uint32).repeat(16, axis=1))
    weight = to_host(mx.dequantize(layer.weight, layer.scales, layer.biases, 64, 8))
    x = mx.array([[1.0] * 64, [-1.0] * 64])
    expected = to_host(x) @ weight.T + to_host(layer.bias)
    assert error(Matmul([Matrix.from_layer(layer)])(x)[0], expected) < 1e-4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_spoils_its_own_row_only(bad):
    layer, _ = linear(("affine", 4, 64), mx.bfloat16, 128)
    x = mx.zeros((2, 128), mx.bfloat16)
    x[0, 77] = bad
    (y,) = Matmul([Matrix.from_layer(layer)])(x)
    assert not mx.isfinite(y[0]).any() and mx.array_equal(y[1], layer.bias)


def test_inputs_may_have_any_strides():
    layer, _ = linear(None, mx.float32, 29)
    product = Matmul([Matrix.from_layer(layer)])
    x = random(0, 32, 6, 64)
    for view in (x[:, 0, :32].T, x[::-2, 1:3, ::2], mx.broadcast_to(x[0, 0, 32:], (3, 32))):
        assert error(product(view)[0], layer(view)) < 1e-6


@pytest.mark.parametrize("num_tokens", [1, 150])
@pytest.mark.parametrize("kind", ["swiglu", "clamped", "ungated"])
def test_experts(kind, num_tokens):
    mx.random.seed(0)
    options = {"activation": SwigluOAI()} if kind == "clamped" else {}
    experts = (SwitchMLP if kind == "ungated" else SwitchGLU)(32, 40, 4, bias=True, **options)
    for _, layer in experts.children().items():
        if "bias" in layer:
            layer.bias = random(1, *layer.bias.shape)
    x = 10 * random(0, num_tokens, 1, 32)
    indices = mx.array([[[3, token % 2]] for token in range(num_tokens)])  # none chooses 2
    expected = experts(x, indices)
    speed_up_linears(experts)
    assert ("_cpu_gate_up" in vars(experts)) == (kind != "ungated")
    assert error(experts(x, indices), expected) < 1e-5


def test_a_format_without_a_kernel_is_reported(caplog):
    layer = nn.Linear(64, 8).to_quantized(mode="mxfp8")
    speed_up_linears(layer)
    assert type(layer) is nn.QuantizedLinear and "no kernel for mxfp8" in caplog.text


ROPE = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": 1000}


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("rms_norm", (None, 1e-5), {}),
        ("rms_norm", (random(1, 44, dtype=mx.bfloat16), 0.5), {}),
        ("rope", (44,), ROPE),
        ("rope", (12,), ROPE | {"scale": 0.25, "offset": mx.array([3, 900])}),
        ("rope", (36,), ROPE | {"traditional": True}),
        ("rope", (4,), ROPE | {"base": None, "freqs": mx.array([-7.0, mx.inf])}),
        ("sigmoid", (), {}),
        ("tanh", (), {}),
        ("gelu", (), {}),
        ("gelu_approx", (), {}),
        ("layer_norm", (None, None, 1e-12), {}),
        ("layer_norm", (random(1, 44), random(2, 44), 0.5), {}),
    ],
)
def test_the_small_operations(name, args, options):
    stock, replacement = next(row[2:] for row in operations.REPLACEMENTS if row[1] == name)
    for size in (1e-3, 1, 100):
        x = size * random(0, 2, 130, 3, 44).swapaxes(1, 2)
        assert error(replacement(x, *args, **options), stock(x, *args, **options)) < 3e-5


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pool": KVCacheGroup(True, 300)},
        {"pool": KVCacheGroup(True, 70, 4)},
        {"soft_cap": 2.0, "has_sinks": True},
        {"keys": Heads(2, 200, mx.float32), "values": Heads(2, 20, mx.float32)},
        *({"quantization": Quantization(32, bits)} for bits in (2, 4, 8)),
    ],
    ids=str,
)
def test_attention_in_chunks_and_with_split_keys(changes):
    heads = Heads(2, 64, mx.float32)
    fields = {"pool": KVCacheGroup(), "keys": heads, "values": heads, **changes}
    layer = LayerCacheSpec("attention", **fields)
    pool = layer.pool
    total = 800
    q = random(0, total, 6, 1, layer.keys.size)
    k, v = random(1, total, 2, 1, layer.keys.size), random(2, total, 2, 1, layer.values.size)
    sinks = 3 * random(3, 6) if layer.has_sinks else None
    store = CpuPageStore([layer, layer])
    store.allocate(range(count_pages(total)))
    outputs = []
    for start, end in ((0, 250), (250, 790), (790, 791), (791, total)):
        passed = pool.passed_pages(start)
        blocks = [NULL_BLOCK if page in passed else page for page in range(count_pages(total))]
        batch = ForwardBatch([start], [end - start], packed=True)
        view = store.layer_caches(batch, store.build_metadata(batch, [blocks]))[1].cache
        written = view.write(k[start:end], v[start:end])
        outputs.append(to_host(view.attend(written, q[start:end], 0.2, None, sinks))[:, :, 0])
    keys, values = (stores._as_stored(to_host(x)[:, :, 0], layer) for x in (k, v))
    window = pool.window - pool.keep or np.inf
    sinks = None if sinks is None else to_host(sinks)
    queries = 0.2 * to_host(q)[-60:, :, 0]
    expected = stores._attention(queries, keys, values, window, layer, sinks)
    assert error(np.concatenate(outputs)[-60:], expected) < (1e-3 if layer.quantization else 1e-5)


@pytest.mark.parametrize(("vocab_size", "dtype"), [(300, mx.float32), (9001, mx.bfloat16)], ids=str)
def test_each_row_of_a_mixed_batch_equals_sampling_by_a_sort(vocab_size, dtype):
    logits, rows = varied_rows(vocab_size, dtype)
    tokens = sample_rows(logits, rows, vocab_size, sampler.sample).read()
    assert_sampled_as_by_a_sort(tokens, logits, rows)


def test_ties_are_sampled_and_bad_rows_fail_as_on_mlx_operations():
    logits = mx.zeros((12, 300))
    logits[:, ::7] = -0.0
    logits[0, 299], logits[1, 5], logits[2] = mx.nan, mx.inf, -mx.inf
    options = {"temperature": 1, "top_k": 4, "top_p": 0.6, "logprobs": 2}
    rows = [Row(SamplingParams(seed=seed, **options), [1], 1) for seed in range(12)]
    actual, expected = (
        [token and token.id for token in sample_rows(logits, rows, 300, *which).read()]
        for which in ([sampler.sample], [])
    )
    assert actual == expected and actual[:3] == [None] * 3 and len(set(actual)) > 5


def test_a_tape_replays_stock_operations_and_kernels_on_new_inputs():
    layer, _ = linear(None, mx.float32, 29)
    product = Matmul([Matrix.from_layer(layer)])

    def step(x, indices):
        left, right = mx.split(mx.concatenate([x[indices], x[:2] * 2]), 2)
        return mx.softmax(product(left + right)[0].T, axis=0), right.sum(0), layer.bias

    first = random(0, 5, 32), mx.array([0, 1])
    placeholders = list(map(kernel.placeholder, first))
    tape = kernel.Tape(placeholders, step(*placeholders))
    for inputs in (first, (random(1, 32, 5).T + 0, mx.array([4, 2]))):
        assert all(map(mx.array_equal, tape(inputs), step(*inputs)))
    with pytest.raises(RuntimeError):
        (placeholders[0] + 1).tolist()


def test_threads_share_the_work_and_then_sleep():
    layer, _ = linear(None, mx.float32, 509, 512)
    product = Matmul([Matrix.from_layer(layer)])
    x = random(0, 8, 512)
    expected = to_host(product(x)[0])
    for num_threads in (8, 1, 5):
        kernel.load(num_threads)
        assert all(np.array_equal(y, expected) for y in [product(x)[0] for _ in range(100)])
    assert len(os.listdir("/proc/self/task")) >= 8
    time.sleep(0.1)
    began = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - began < 0.05  # seven spinning threads would take at least 0.2


@pytest.mark.parametrize("instructions", [None])
def test_every_instruction_set_compiles(instructions):
    """CI installs the cross compiler. AVX2 is built, and run, by the tests above."""
    arm = shutil.which("aarch64-linux-gnu-g++")
    if not (IS_X86 and arm):
        pytest.skip("needs an x86 machine with g++-aarch64-linux-gnu")
    targets = [(["-march=icelake-server"], "g++"), (["-march=armv8.2-a+dotprod"], arm)]
    with ThreadPoolExecutor() as pool:
        libraries = pool.map(lambda target: kernel_build.build_kernels(*target), targets)
    assert all(b"set_num_threads" in library.read_bytes() for library in libraries)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(
    ("num_queries", "num_keys", "head_size", "mask_shape"),
    [
        (1, 1, 8, None),
        (131, 131, 44, (2, 1, 1, 131)),
        (7, 150, 256, (7, 150)),
        (70, 70, 64, (2, 1, 70, 70)),
        (133, 133, 32, "causal"),
        (5, 200, 128, "causal"),
    ],
)
def test_dense_attention_equals_mlxs(num_queries, num_keys, head_size, mask_shape, dtype):
    mx.random.seed(0)
    queries = mx.random.normal((2, num_queries, 4, head_size)).astype(dtype).swapaxes(1, 2)
    keys, values = mx.random.normal((2, 2, 2, num_keys, head_size)).astype(dtype)
    mask = mask_shape
    if isinstance(mask_shape, tuple):  # whole tiles at the start are hidden, and the last key never
        positions = mx.arange(num_keys)
        mask = mx.random.bernoulli(0.5, mask_shape) & (positions > 65) | (positions == num_keys - 1)
    actual = dense_attention(None, queries, keys, values, scale=0.3, mask=mask)
    widened = [array.astype(mx.float32) for array in (queries, keys, values)]
    expected = mx.fast.scaled_dot_product_attention(*widened, scale=0.3, mask=mask)
    tolerance = 2e-5 if dtype == mx.float32 else 1e-2
    np.testing.assert_allclose(actual.astype(mx.float32), expected, rtol=tolerance, atol=tolerance)
