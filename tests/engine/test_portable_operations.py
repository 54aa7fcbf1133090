"""A decode step against mlx-lm's own, operation by operation, and what makes it shorter."""

import gc
import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from launcher.engine.backends.portable import matmul
from launcher.engine.backends.portable.matmul import flatten_inputs, fuse_projections
from launcher.engine.model import caches
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.weights import parameter_bytes
from tests.engine.test_parity import ask, assert_same, prompt
from tests.engine.test_portable_batching import decoding
from tests.support.graphs import next_step, operations
from tests.support.plans import engine_for, plan_for, run, start

VIEWS = ("Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose")


def stock_step(folder, lengths):
    """With the caches that mlx-lm's server would use. They have room for the token already."""
    model = load_model(folder)[0]
    rows = [make_prompt_cache(model) for _ in lengths]
    for row, length in zip(rows, lengths, strict=True):
        model(mx.array([prompt(length)]), cache=row)
    cache = [type(own[0]).merge(own) for own in zip(*rows, strict=True)] if rows[1:] else rows[0]
    tokens = mx.array([1] * len(lengths))
    mx.eval(model(tokens[:, None], cache=cache), [caches.arrays_of(each) for each in cache])
    return operations(
        [model(tokens[:, None], cache=cache)[:, -1, :]], *map(caches.arrays_of, cache)
    )


def launches(counts):
    return sum(number for name, number in counts.items() if name not in VIEWS)


@pytest.fixture
def compiling():
    """As on a GPU. On CPU it takes a C++ compiler."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    yield mx.enable_compile
    mx.disable_compile()


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("family", ["dense", "moe", "hybrid"])
def test_a_decode_step_has_fewer_operations_than_mlx_lms(tiny, family, bits):
    folder = tiny(family, bits=bits, num_hidden_layers=4)
    engine = engine_for(folder, {"prompt_cache.enabled": False})
    for rows in (1, 4, 8):
        lengths = range(10, 10 + rows)
        ours, stock = next_step(decoding(engine, lengths)), stock_step(folder, lengths)
        assert ours.total() < stock.total()
        assert launches(ours) <= launches(stock) - 2 * 4  # two or more in each layer
        for number in range(rows):
            engine.cancel(number)


def test_compiled_experts_give_the_same_answers_in_fewer_operations(tiny, compiling):
    """The plan for a CPU turns compiling off, so it is turned on once the engine has started."""
    engine, requests = engine_for(tiny("moe")), [ask(n, prompt(9 + n), 4) for n in range(3)]
    compiling()
    outputs = run(engine, requests)
    for request in requests:
        assert_same(tiny("moe"), request, outputs[request.id])
    ours, stock = next_step(decoding(engine, [5, 6])), stock_step(tiny("moe"), [5, 6])
    assert ours["Divide"] == 0 < stock["Divide"]
    weights, own = mx.get_active_memory(), parameter_bytes(engine.executor.runner.model)
    del engine
    gc.collect()
    assert mx.get_active_memory() <= weights - own


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("family", ["biased", "sinks", "hybrid"])
def test_fused_projections_keep_the_logits_and_one_copy_of_the_weights(tiny, family, flatten):
    model, tokens = load_model(tiny(family, bits=4))[0], mx.array([[3], [4], [5]])
    mx.eval(expected := model(tokens))
    infer_cache_layout(model, None, None)
    gc.collect()
    mx.reset_peak_memory()
    before, separate = mx.get_active_memory(), operations([model(tokens)])["QuantizedMatmul"]
    fuse_projections(model, 1, flatten)
    assert operations([model(tokens)])["QuantizedMatmul"] == separate  # there was no room
    fuse_projections(model, 2**20, flatten)
    assert mx.get_peak_memory() - before < parameter_bytes(model) / 3
    if flatten:
        flatten_inputs(model)
    assert operations([model(tokens)])["QuantizedMatmul"] <= separate - 4
    assert mx.get_active_memory() <= before + 1000
    assert mx.allclose(model(tokens), expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "given"), [(1, 1), (2, 2), (3, 8), (7, 8), (9, 9)])
def test_a_few_rows_are_padded_for_a_wide_matrix(monkeypatch, rows, given):
    layer, x = nn.QuantizedLinear(64, 16384), mx.random.normal((rows, 1, 64))
    expected, multiply, seen = layer(x), mx.quantized_matmul, []
    flatten_inputs(layer)
    monkeypatch.setattr(
        mx, "quantized_matmul", lambda x, *a, **k: seen.append(x.shape[-2]) or multiply(x, *a, **k)
    )
    assert mx.allclose(layer(x), expected, atol=1e-5) and seen == [given]


def test_a_chunk_of_a_prompt_ends_at_the_last_layers_keys(tiny, monkeypatch):
    engine = engine_for(tiny("dense", num_hidden_layers=2), {"batch.prefill_step": 16})
    evaluate, products_run = mx.async_eval, []

    def counting(*trees):
        products_run.append(operations(a for _, a in tree_flatten(trees))["Matmul"])
        evaluate(*trees)

    monkeypatch.setattr(mx, "async_eval", counting)
    engine.add(ask(0, prompt(40), 1))
    engine.step()
    assert products_run == [6, 1]  # attention has two of the six


def test_fused_projections_can_be_turned_off(tiny):
    fused, plain = (
        next_step(decoding(engine_for(tiny(), {"fast.fused_projections": on}), [5]))["Matmul"]
        for on in (True, False)
    )
    assert plain - fused == 2 * 3


@pytest.mark.parametrize(("family", "bits"), [("moe", None), ("sinks", 4), ("biased", 6)])
def test_a_joined_product_that_is_wrong_at_start_up_is_turned_off(tiny, monkeypatch, family, bits):
    plan, sound = plan_for(tiny(family, bits=bits)), matmul._with_siblings
    assert start(plan)[1].warnings == ()
    monkeypatch.setattr(matmul, "_with_siblings", lambda *a, **options: -sound(*a, **options))
    engine, readback = start(plan)
    assert readback.warnings[0].startswith("fast.fused_projections is turned off")
    assert readback.settings["fast.fused_projections"] is False
    assert_same(tiny(family, bits=bits), request := ask(0, prompt(9), 3), run(engine, [request])[0])
