"""The sampler's distributions and penalties, alone and in a batch."""

import math
from collections import Counter

import mlx.core as mx
import pytest

from launcher import Generator, LaunchError
from launcher.engine.backends.cuda.graph.tracing import trace
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.sample.sampler import Sampler, sample
from tests.support.plans import engine_for, plan_for, run, tokens_of

PROBS = [0.1, 0.5, 0.25, 0.15]


def draw(options, count=3000, history=(), prompt_length=0):
    logits = mx.broadcast_to(mx.log(mx.array(PROBS)), (count, 4))
    samplers = [Sampler(options, history, prompt_length, 4)] * count
    return sample(logits, samplers, range(count)).read()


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


@pytest.mark.parametrize("penalty", [0.0, 0.5])
def test_only_one_kind_of_gather_has_to_be_compiled(penalty):
    options = [
        SamplingParams(logprobs=2, presence_penalty=penalty),
        SamplingParams(temperature=1.0, top_p=0.5),
    ]

    def step(logits):
        sampled = sample(logits, [Sampler(params, [1, 2], 1, 8) for params in options], [2, 2])
        return [sampled.host_tokens, *sampled.logprobs[0], *sampled.output_counts]

    kinds = {
        (operation.name, operation.inputs[0].dtype, operation.inputs[1].dtype)
        for operation in trace(step, [mx.zeros((2, 8), mx.bfloat16)]).operations
        if operation.name.startswith(("Gather", "Scatter"))
    }
    assert kinds == {("Gather", mx.float32, mx.uint32)}
