"""Compare ranks in separate processes, linked by MLX's ring, with mlx-lm on one machine."""

import shutil
import sys
from dataclasses import replace
from functools import partial

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from launcher.engine.protocol.request import Request, SamplingParams
from launcher.memory.grammars import Grammar
from launcher.text.processor import Processor
from tests.engine.test_parity import SMALL_STEPS, ask, assert_same, prompt
from tests.support.cluster import engines, write_cluster
from tests.support.plans import engine_for, run, tokens_of, with_kernels

KINDS = ["dense", "sliding", "moe", "hybrid"]
SHAPES = [(70, 14), (1, 20), (23, 4), (250, 12), (2, 9), (41, 6)]
REQUESTS = [ask(n, prompt(length), count) for n, (length, count) in enumerate(SHAPES)]
# Three ranks can share these heads and widths.
THIRDS = {
    "hidden_size": 96,
    "intermediate_size": 96,
    "moe_intermediate_size": 96,
    "vocab_size": 321,
    **{"num_attention_heads": 6, "num_key_value_heads": 3},
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 3},
}


def all_tokens(outputs):
    """Return the prompt's tokens that have logprobs, and the completion's tokens."""
    return [token for output in outputs for token in (*output.prompt_tokens, output.token) if token]


def assert_matches_and_reuses_prefix(driver, model):
    outputs = driver.run([*REQUESTS, ask(9, prompt(30, 1), 2000)], cancelled=[9])
    for request in REQUESTS:
        assert_same(model, request, outputs[request.id])
    turn = ask(10, (*REQUESTS[0].prompt, *tokens_of(outputs[0]), *prompt(9)), 5)
    turn_outputs = driver.run([turn])[10]
    assert_same(model, turn, turn_outputs)
    assert turn_outputs[0].cached_tokens >= 64
    assert driver.stats.running == 0


@pytest.mark.e2e
@pytest.mark.parametrize("budgets", [(1, 2), (2, 1, 3)], ids=["two", "three"])
@pytest.mark.parametrize("family", KINDS)
def test_a_pipeline_with_uneven_shares(tiny, tmp_path, family, budgets):
    model = tiny(family, num_hidden_layers=6)
    with engines(write_cluster(tmp_path, model, budgets), SMALL_STEPS) as driver:
        assert_matches_and_reuses_prefix(driver, model)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "ranks"), [("dense", 3), ("sinks", 2), ("moe", 2), ("hybrid", 3), ("mla", 2)]
)
def test_a_tensor_split(tiny, tmp_path, family, ranks):
    model = tiny(family, **THIRDS) if ranks == 3 else tiny(family)
    profile = write_cluster(tmp_path, model, [1] * ranks, cluster={"split": "tensor"})
    with engines(profile, SMALL_STEPS) as driver:
        assert_matches_and_reuses_prefix(driver, model)


@pytest.mark.e2e
@pytest.mark.skipif(not shutil.which("g++"), reason="mx.compile needs a compiler on CPU")
def test_an_all_reduce_inside_a_compiled_function_reaches_the_other_rank(tiny, tmp_path):
    shape = {"num_local_experts": 2, "num_experts_per_tok": 2, "shared_intermediate_size": 0}
    model = tiny(model_type="minimax", num_hidden_layers=1, rotary_dim=32, **shape)
    profile = write_cluster(tmp_path, model, (1, 1), cluster={"split": "tensor", "timeout": 600})
    with engines(profile, SMALL_STEPS, lambda plan: replace(plan, environment={})) as driver:
        request = ask(0, prompt(5), 3)  # its chunk has the shape of a profiling pass
        assert_same(model, request, driver.run([request])[0])


@pytest.mark.e2e
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_drafts_on_ranks_with_enough_layers_to_launch_them_early(tiny, tmp_path, split):
    model = tiny("hybrid", num_hidden_layers=10)
    sampling = SamplingParams(1.0, logit_bias={5: 12, 6: 10}, seed=3)
    requests = [Request(n, [5, 5, 6] * (3 + 9 * n), 20, sampling) for n in range(3)]
    expected = run(engine_for(model, {"model.lookup_tokens": 0}), requests)
    profile = write_cluster(tmp_path, model, (1, 1), cluster={"split": split})
    with engines(profile, {"model.lookup_tokens": 4}) as driver:
        outputs = driver.run(requests)
        assert driver.stats.counts["draft_tokens"]
    assert all(tokens_of(outputs[number]) == tokens_of(expected[number]) for number in expected)


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_sampling_grammars_prompt_logprobs_and_a_draft_model(tiny, tmp_path, family):
    model = tiny(family, num_hidden_layers=6)
    draft = tiny(seed=1)
    sampling = SamplingParams(temperature=0.8, top_p=0.9, seed=7, logprobs=1)
    requests = [
        Request(0, prompt(40), 24, sampling),
        Request(1, prompt(5), 12, replace(sampling, presence_penalty=1.0, logit_bias={9: 3.0})),
        Request(2, prompt(7), 8, grammar=Grammar("start: /[a-c]{20}/")),
        Request(3, prompt(50), 2, SamplingParams(logprobs=0), prompt_logprobs=True),
    ]
    alone = engine_for(model, SMALL_STEPS)
    alone.use_vocabulary(
        Processor(model, alone.scheduler.capacity.costs.model_spec, False).vocabulary
    )
    expected = run(alone, requests)
    with engines(
        write_cluster(tmp_path, model, (1, 1)), SMALL_STEPS | {"model.draft": str(draft)}
    ) as driver:
        outputs = driver.run(requests)
        assert driver.stats.counts["draft_tokens"]
    for request in requests:
        ours = all_tokens(outputs[request.id])
        theirs = all_tokens(expected[request.id])
        assert [token.id for token in ours] == [token.id for token in theirs]
        expected_logprobs = [token.logprob or 0 for token in theirs]
        assert [token.logprob or 0 for token in ours] == pytest.approx(expected_logprobs, abs=2e-4)


@pytest.mark.cuda
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs the emulator")
@pytest.mark.parametrize(("family", "split"), [("hybrid", "pipeline"), ("moe", "tensor")])
def test_the_cuda_fast_paths(tiny, tmp_path, family, split):
    """Each token must be nearly the best one, since 16 bits round differently on every path."""
    wide = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 4}
    model = tiny(family, dtype="bfloat16", bits=4, **wide)
    profile = write_cluster(tmp_path, model, (1, 1), cluster={"split": split})
    settings = {"batch.parallel": 2, "batch.prefill_step": 16, "model.lookup_tokens": 0}
    settings |= {"cluster.batches": 1, "cluster.timeout": 600}
    uses_graphs = split == "pipeline"
    kernels = partial(with_kernels, compiled_decode=uses_graphs, fused_blocks=uses_graphs)
    requests = [ask(n, prompt(length), 4) for n, length in enumerate((20, 3))]
    with engines(profile, settings, kernels, "tests.support.emulated_worker") as driver:
        assert driver.engine_info.warnings == ()
        fast = driver.engine_info.settings
        assert fast["fast.paged_attention"] and fast["fast.compiled_decode"] == uses_graphs
        outputs = driver.run(requests)
    plain = load_model(model)[0]
    for request in requests:
        completion = tokens_of(outputs[request.id])
        logits = plain(mx.array([[*request.prompt, *completion[:-1]]]))[0, -4:].astype(mx.float32)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        expected = logprobs[mx.arange(4), mx.array(completion)].tolist()
        assert [output.token.logprob for output in outputs[request.id]] == pytest.approx(
            expected, abs=0.06
        )
