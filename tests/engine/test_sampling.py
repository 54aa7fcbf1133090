"""The sampler's distributions and penalties, alone and in a batch."""

import math
import re
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from launcher import Generator, LaunchError
from launcher.engine.backends.cuda.graph.tracing import trace
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.memory.costs import Costs
from tests.support.plans import engine_for, plan_for, run, tokens_of
from tests.support.sampling import Row, assert_sampled_as_by_a_sort, sample_rows, varied_rows

PROBS = [0.1, 0.5, 0.25, 0.15]


def draw(options, count=3000, history=(0,), prompt_length=1):
    logits = mx.broadcast_to(mx.log(mx.array(PROBS)), (count, 4))
    rows = [Row(replace(options, seed=seed), history, prompt_length) for seed in range(count)]
    return sample_rows(logits, rows).read()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, [prob**2 for prob in PROBS]),
        ({"top_k": 2}, [0, 0.5, 0.25, 0]),
        ({"top_k": 99}, PROBS),
        ({"top_p": 0.8}, [0, 0.5, 0.25, 0.15]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0, 0.5, 0.25, 0.15]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"logit_bias": {1: -100}}, [0.1, 0, 0.25, 0.15]),
    ],
)
def test_the_distribution(options, weights):
    counts = Counter(token.id for token in draw(SamplingParams(**{"temperature": 1, **options})))
    for token, weight in enumerate(weights):
        assert counts[token] / 3000 == pytest.approx(
            weight / sum(weights), abs=0.03 if weight else 0
        )


def test_penalties_count_the_completion_and_repetition_the_prompt_too():
    def shifts(**options):
        (token,) = draw(
            SamplingParams(logprobs=4, **options), 1, history=[0, 1, 1, 2], prompt_length=1
        )
        logprobs = dict(token.alternatives)
        plain = mx.log(mx.array(PROBS)).tolist()
        return [logprobs[n] - logprobs[3] - plain[n] + plain[3] for n in range(3)]

    assert shifts(frequency_penalty=0.5) == pytest.approx([0, -1, -0.5], abs=1e-5)
    assert shifts(presence_penalty=0.5) == pytest.approx([0, -0.5, -0.5], abs=1e-5)
    assert shifts(repetition_penalty=2) == pytest.approx(
        mx.log(mx.array(PROBS[:3])).tolist(), abs=1e-5
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_staggered_requests_with_different_options_each_equal_their_solo_completion(tiny, overlap):
    options = [
        SamplingParams(),
        SamplingParams(temperature=1, seed=1),
        SamplingParams(logit_bias={40: 100}),
        SamplingParams(temperature=0.7, top_p=0.5, seed=2, presence_penalty=1),
        SamplingParams(frequency_penalty=2, logprobs=3),
        SamplingParams(temperature=1, seed=3),
    ]
    requests = [Request(n, [5, 6, 7], 8 + 3 * n, params) for n, params in enumerate(options)]
    engine = engine_for(tiny())
    alone = [tokens_of(run(engine, [request])[request.id]) for request in requests]
    engine.overlap = overlap
    assert [tokens_of(outputs) for outputs in run(engine, requests, every=2).values()] == alone
    assert len({tuple(tokens[:8]) for tokens in alone}) >= 5


@pytest.mark.parametrize("option", [{"max_tokens": 0}, {"temperature": math.nan}, {"top_p": -3}])
def test_the_python_api_refuses_options_out_of_range(tiny, option):
    generator = Generator(plan_for(tiny(), {"memory.budget_gib": 8}))
    with pytest.raises(LaunchError, match=f"{next(iter(option))} is"):
        next(generator.stream("hi", **option))


@pytest.mark.parametrize("vocab_size", [300, 40_000])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_each_row_of_a_mixed_batch_equals_sampling_by_a_sort(vocab_size, dtype):
    logits, rows = varied_rows(vocab_size, dtype)
    assert_sampled_as_by_a_sort(sample_rows(logits, rows, vocab_size).read(), logits, rows)


def test_a_row_samples_alone_as_it_does_in_a_batch():
    logits, rows = varied_rows(1000, mx.bfloat16)
    rows = [row._replace(pending=()) for row in rows]
    alone = [sample_rows(logits[n : n + 1], [row], 1000).read()[0] for n, row in enumerate(rows)]
    assert alone == sample_rows(logits[: len(rows)], rows, 1000).read()


def test_a_row_with_a_nan_fails_alone():
    logits, rows = varied_rows(300, mx.float32)
    logits[::2, 7] = mx.nan
    rows = [row._replace(allowed=None) for row in rows]
    tokens = sample_rows(logits, rows, 300).read()
    assert not any(tokens[::2]) and all(tokens[1::2])


def test_sampling_with_every_option_stays_within_its_memory(tiny):
    vocab_size = 65536
    model_spec = replace(plan_for(tiny()).fit.model_spec, vocab_size=vocab_size)
    allowed_bytes = Costs(model_spec, 0, 0, 0, 0).decode_bytes([(2, False)] * 2)
    params = SamplingParams(1, 0.9, 500, presence_penalty=1, logit_bias={1: 1}, logprobs=20)
    rows = [Row(params, [1, 2], 1, allowed=np.ones(vocab_size, bool))] * 2
    mx.synchronize()
    mx.reset_peak_memory()
    before_bytes = mx.get_active_memory()
    mx.eval(sample_rows(mx.ones((2, vocab_size), mx.bfloat16), rows).arrays)
    assert mx.get_peak_memory() - before_bytes <= allowed_bytes


def operations_of(options, num_rows, vocab_size=65536):
    def step(logits):
        rows = [Row(params, [1, 2], 1, pending=[3]) for params in options] * num_rows
        return [array for array in sample_rows(logits, rows).arrays if array is not None]

    return trace(
        step, [mx.zeros((2 * len(options) * num_rows, vocab_size), mx.bfloat16)]
    ).operations


MIXED = [
    SamplingParams(logprobs=5, logit_bias={1: 1}),
    SamplingParams(temperature=1.0, top_p=0.95, top_k=20, presence_penalty=1.5),
    SamplingParams(temperature=1.0, top_p=0.5),
]


def test_no_operation_sorts_or_scans_the_vocabulary_and_none_is_added_for_a_row():
    operations = operations_of(MIXED, 2)
    slow = [op for op in operations if re.search("Sort|Partition|Scan|Cum", op.name)]
    assert max(op.inputs[0].shape[-1] for op in slow) == 20 * 128
    assert len(operations_of(MIXED, 4)) == len(operations)


def test_only_one_kind_of_gather_and_of_scatter_has_to_be_compiled():
    kinds = {
        (operation.name, operation.inputs[0].dtype, operation.inputs[1].dtype)
        for operation in operations_of(MIXED, 1)
        if operation.name.startswith(("Gather", "Scatter"))
    }
    assert kinds == {("Gather", mx.float32, mx.uint32), ("Scatter", mx.uint32, mx.uint32)}
