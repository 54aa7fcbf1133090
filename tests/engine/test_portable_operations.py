"""The operations of a decode step, counted against mlx-lm's, and what reduces them."""

import gc
import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from launcher.engine.backends.portable import attention, cuda_shapes, matmul, narrow_rope
from launcher.engine.backends.portable.compiling import compile_feed_forwards
from launcher.engine.backends.portable.cuda_shapes import reshape_matmuls
from launcher.engine.backends.portable.matmul import fuse_projections
from launcher.engine.model import caches
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.patching import patch
from launcher.engine.model.weights import parameter_bytes
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.hardware.machine import CUDA
from launcher.memory.costs import estimate_costs
from tests.engine.test_parity import ask, assert_same, prompt
from tests.engine.test_portable_batching import decoding
from tests.support.graphs import next_step, operations
from tests.support.plans import engine_for, plan_for, run, start

VIEWS = ("Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose")


def mlx_lm_step(folder, lengths):
    """Count a decode step's operations on the caches of mlx-lm's server, once they have grown."""
    model = load_model(folder)[0]
    rows = [make_prompt_cache(model) for _ in lengths]
    for row, length in zip(rows, lengths, strict=True):
        model(mx.array([prompt(length)]), cache=row)
    cache = (
        [type(layer_caches[0]).merge(layer_caches) for layer_caches in zip(*rows, strict=True)]
        if rows[1:]
        else rows[0]
    )
    tokens = mx.array([1] * len(lengths))
    mx.eval(
        model(tokens[:, None], cache=cache),
        [caches.arrays_of(layer_cache) for layer_cache in cache],
    )
    return operations(
        [model(tokens[:, None], cache=cache)[:, -1, :]], *map(caches.arrays_of, cache)
    )


def launches(counts):
    return sum(number for name, number in counts.items() if name not in VIEWS)


@pytest.fixture
def compiling():
    """Yield a function that turns `mx.compile` on, as on a GPU. On the CPU that needs g++."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    yield mx.enable_compile
    mx.disable_compile()


@pytest.mark.slow_unless("dense")
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("family", ["dense", "moe", "hybrid"])
def test_a_decode_step_has_fewer_operations_than_mlx_lms(tiny, family, bits):
    folder = tiny(family, bits=bits, num_hidden_layers=4)
    engine = engine_for(folder, {"prompt_cache.enabled": False})
    for rows in (1, 4, 8):
        lengths = range(10, 10 + rows)
        ours = next_step(decoding(engine, lengths))
        theirs = mlx_lm_step(folder, lengths)
        assert ours.total() < theirs.total()
        assert launches(ours) <= launches(theirs) - 2 * 4  # two or more in each layer
        for number in range(rows):
            engine.cancel(number)


def test_compiled_experts_give_the_same_completions_in_fewer_operations(tiny, compiling):
    """The plan for a CPU turns compiling off, so it is turned on once the engine has started."""
    engine = engine_for(tiny("moe"))
    requests = [ask(request_id, prompt(9 + request_id), 4) for request_id in range(3)]
    compiling()
    outputs = run(engine, requests)
    for request in requests:
        assert_same(tiny("moe"), request, outputs[request.id])
    ours = next_step(decoding(engine, [5, 6]))
    theirs = mlx_lm_step(tiny("moe"), [5, 6])
    assert ours["Divide"] == 0 < theirs["Divide"]
    active_bytes = mx.get_active_memory()
    weights_bytes = parameter_bytes(engine.executor.runner.model)
    del engine
    gc.collect()
    assert mx.get_active_memory() <= active_bytes - weights_bytes


@pytest.mark.parametrize("on_cuda", [False, True])
@pytest.mark.parametrize("family", ["biased", "sinks", "hybrid"])
def test_fused_projections_keep_the_logits_and_one_copy_of_the_weights(
    tiny, monkeypatch, family, on_cuda
):
    monkeypatch.setattr(cuda_shapes, "_MIN_SPLIT_WEIGHTS", 0)
    model = load_model(tiny(family, bits=4, hidden_size=128))[0]
    tokens = mx.array([[3], [4], [5], [6]])
    expected = model(tokens)
    mx.eval(expected)
    infer_cache_layout(model, None, None)
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    separate = operations([model(tokens)])["QuantizedMatmul"]
    fuse_projections(model, 1, on_cuda)
    assert operations([model(tokens)])["QuantizedMatmul"] == separate  # there was no room
    fuse_projections(model, 2**20, on_cuda)
    assert mx.get_peak_memory() - before < parameter_bytes(model) / 3
    if on_cuda:
        reshape_matmuls(model)
    assert operations([model(tokens)])["QuantizedMatmul"] <= separate - 4
    assert mx.get_active_memory() <= before + 1000
    assert mx.allclose(model(tokens), expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
@pytest.mark.parametrize(
    ("leading", "input_size", "output_size", "matmul_rows"),
    [
        ((1, 1), 256, 64, 1),
        ((2, 1), 256, 64, 8),
        ((1, 3), 256, 64, 12),
        ((7,), 256, 64, 14),
        ((3, 3), 256, 64, 18),
        ((3, 3), 256, 128, 9),  # wide enough
        ((17, 1), 256, 64, 17),
        ((1, 3), 384, 64, 3),  # a quarter of a row is no whole tile
        ((1, 4), 256, 32, 4),  # too small
    ],
)
def test_a_few_rows_are_split_without_a_copy_of_the_weights(
    monkeypatch, mode, leading, input_size, output_size, matmul_rows
):
    monkeypatch.setattr(cuda_shapes, "_MIN_SPLIT_WEIGHTS", 256 * 64)
    monkeypatch.setattr(cuda_shapes, "_MAX_NARROW_OUTPUTS", 64)
    layer = nn.Linear(input_size, output_size).to_quantized(mode=mode)
    x = mx.random.normal((*leading, input_size))
    expected = layer(x)
    mx.eval(expected)
    active_bytes = mx.get_active_memory()
    reshape_matmuls(layer)
    mx.eval(layer(x))
    mx.synchronize()
    assert mx.get_active_memory() <= active_bytes
    multiply = mx.quantized_matmul
    seen = []
    monkeypatch.setattr(
        mx, "quantized_matmul", lambda x, *a, **k: seen.append(x.shape[-2]) or multiply(x, *a, **k)
    )
    actual = layer(x)
    assert actual.shape == expected.shape and mx.allclose(actual, expected, atol=1e-5)
    assert seen == [matmul_rows]


def test_split_matmuls_stay_within_a_decode_steps_reservation(tiny, monkeypatch):
    monkeypatch.setattr(cuda_shapes, "_MIN_SPLIT_WEIGHTS", 0)
    folder = tiny(bits=4, hidden_size=256, vocab_size=8192)
    plan = plan_for(folder)
    model = load_model(folder)[0]
    reshape_matmuls(model)
    costs = estimate_costs(plan.fit.model_spec, CUDA, plan.settings.fast)
    for num_rows in (2, 3, 7):
        mx.reset_peak_memory()
        active_bytes = mx.get_active_memory()
        mx.eval(model(mx.zeros((num_rows, 1), mx.int32)))
        peak_bytes = mx.get_peak_memory() - active_bytes
        assert peak_bytes <= costs.decode_bytes([(1, True)] * num_rows)


def test_draft_tokens_go_through_compiled_mlps(tiny, compiling):
    model = load_model(tiny())[0]
    mlp = model.layers[0].mlp
    x = mx.random.normal((1, 6, mlp.up_proj.weight.shape[1]))
    expected = mlp(x)
    compiling()
    compile_feed_forwards(model)
    traces = []
    patch(mlp.up_proj, lambda call, *args: traces.append(1) or call(*args))
    assert all(mx.allclose(mlp(x), expected, atol=1e-5) for _ in range(2)) and len(traces) == 1


def test_a_tied_output_matrix_is_split_and_still_embeds(monkeypatch):
    monkeypatch.setattr(cuda_shapes, "_MIN_SPLIT_WEIGHTS", 0)
    layer = nn.QuantizedEmbedding(96, 256)
    tokens = mx.array([[3, 95, 7, 0]])
    expected = layer.as_linear(layer(tokens))
    reshape_matmuls(layer)
    actual = layer.as_linear(layer(tokens))
    assert operations([actual])["Slice"] == 2 and mx.allclose(actual, expected, atol=1e-5)


def test_a_verifying_pass_launches_layers_before_it_has_built_the_last(tiny, monkeypatch):
    """A plain step is launched whole, since the step before it keeps the device busy."""
    folder = tiny("hybrid", num_hidden_layers=12)
    engine = engine_for(folder, {"model.lookup_tokens": 3})
    runner = engine.executor.runner
    evaluate, run_pass = mx.async_eval, runner._run_pass
    launches_so_far = []
    launches_in_pass = {False: set(), True: set()}

    def counting(batch, tokens, eval_per_layer):
        launches_so_far.clear()
        result = run_pass(batch, tokens, eval_per_layer)
        if not eval_per_layer:
            launches_in_pass[bool(batch[0].num_draft_tokens)].add(len(launches_so_far))
        return result

    monkeypatch.setattr(mx, "async_eval", lambda *a: launches_so_far.append(1) or evaluate(*a))
    monkeypatch.setattr(runner, "_run_pass", counting)
    run(engine, [Request(0, [5] * 9, 12, SamplingParams(logit_bias={5: 100}))])
    assert launches_in_pass == {False: {0}, True: {3}}


def test_a_prefill_chunk_ends_at_the_last_layers_keys(tiny, monkeypatch):
    engine = engine_for(tiny("dense", num_hidden_layers=2), {"batch.prefill_step": 16})
    evaluate = mx.async_eval
    matmuls_run = []

    def counting(*trees):
        matmuls_run.append(operations(a for _, a in tree_flatten(trees))["Matmul"])
        evaluate(*trees)

    monkeypatch.setattr(mx, "async_eval", counting)
    engine.add(ask(0, prompt(40), 1))
    engine.step()
    assert matmuls_run == [6, 1]  # attention has two of the six


def test_fused_projections_can_be_turned_off(tiny):
    fused, plain = (
        next_step(decoding(engine_for(tiny(), {"fast.fused_projections": on}), [5]))["Matmul"]
        for on in (True, False)
    )
    assert plain - fused == 2 * 3


@pytest.mark.slow_unless("moe")
@pytest.mark.parametrize(("family", "bits"), [("moe", None), ("sinks", 4), ("biased", 6)])
def test_a_merged_matmul_that_is_wrong_at_start_up_is_turned_off(tiny, monkeypatch, family, bits):
    plan = plan_for(tiny(family, bits=bits))
    original = matmul._with_siblings
    assert start(plan)[1].warnings == ()
    monkeypatch.setattr(matmul, "_with_siblings", lambda *a, **options: -original(*a, **options))
    engine, engine_info = start(plan)
    assert engine_info.warnings[0].startswith("fast.fused_projections is turned off")
    assert engine_info.settings["fast.fused_projections"] is False
    request = ask(0, prompt(9), 3)
    assert_same(tiny(family, bits=bits), request, run(engine, [request])[0])


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("dims", [4, 16, 20])
def test_narrow_rope_gives_cuda_enough_tokens_and_the_same_result(dims, traditional):
    def rope(x, dims, **options):
        assert x.shape[-2] * 2 ** ((dims // 2).bit_length() - 1) >= 16
        return mx.fast.rope(x, dims, **options)

    x = mx.random.normal((130, 2, 1, 32))
    options = {"traditional": traditional, "base": 1e4, "scale": 1.0, "offset": mx.arange(130)}
    assert mx.allclose(
        narrow_rope._rope(rope, x, dims, **options), mx.fast.rope(x, dims, **options)
    )


def test_a_long_piece_is_summed_page_by_page():
    queries = mx.random.normal((3, 4, 1, 32))
    prefix, lanes = (
        [mx.random.normal(shape) for _ in "kv"] for shape in ((1, 2, 1283, 32), (3, 2, 7, 32))
    )
    output = attention.attend(queries, [prefix, lanes], 0.3, None, None, None)
    assert operations([output])["Sum"] == 1
    joined = attention.join([[mx.repeat(part, 3, axis=0) for part in prefix], lanes])
    assert mx.allclose(
        output, attention.attend(queries, [joined], 0.3, None, None, None), atol=1e-5
    )
