"""Each CUDA fast path against MLX's operations: on the GPU if there is one, else emulated."""

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import block_pool
from launcher.engine.backends.registry import backends_for
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.request import Request
from launcher.engine.protocol.scheduler_output import BlockChanges, BlockCopy, ScheduledSeq
from launcher.settings.schema import FastPathSettings
from tests.support.cuda import (  # noqa: F401
    assert_same_distributions,
    device,
    forced_token_params,
    relative_error,
)
from tests.support.models import BASE, FAMILIES, build_model
from tests.support.plans import plan_for, run, start, with_kernels

pytestmark = pytest.mark.cuda


def runner_and_reference(family, bits, fast, **changes):
    config = {**BASE, **FAMILIES[family], "head_dim": 64, "vocab_size": 64, **changes}
    model, reference = (build_model(config, "bfloat16", bits)[0] for _ in range(2))
    mx.eval(model.parameters())  # or a GPU's trace would include drawing the last layer's weights
    return ModelRunner(model, infer_cache_layout(model, None, None), backends_for(fast)), reference


def is_paged(runner):
    return all(isinstance(store, block_pool.BlockPool) for store in runner.stores)


@pytest.mark.parametrize(
    ("family", "bits", "fast"),
    [
        ("dense", 4, FastPathSettings()),
        ("dense", 4, FastPathSettings(compiled_decode=False)),
        ("dense", 4, FastPathSettings(fused_blocks=False)),
        ("dense", 4, FastPathSettings(fused_blocks=False, fused_projections=False)),
        ("dense", 4, FastPathSettings(paged_attention=False)),
        ("moe", 4, FastPathSettings()),
        ("sliding", 4, FastPathSettings()),
        ("hybrid", 4, FastPathSettings()),
        ("sinks", 4, FastPathSettings()),
        ("capped", 4, FastPathSettings()),
        ("mamba2", 4, FastPathSettings()),
        ("mla", 4, FastPathSettings()),
    ],
)
def test_logits_of_complete_models(family, bits, fast, caplog):
    changes = {"num_experts_per_tok": 4} if family in ("moe", "sinks") else {}  # no routing to flip
    if family == "mla":
        changes = {"num_experts_per_tok": 4, "qk_nope_head_dim": 32, "v_head_dim": 32}
    runner, reference = runner_and_reference(family, bits, fast, **changes)
    assert is_paged(runner) == fast.paged_attention
    prompts = [
        [(7 * n + seq_index) % 64 for n in range(length)]
        for seq_index, length in enumerate((40, 2))
    ]
    pools = {layer.pool for layer in runner.cache_layout.layers}
    tables = [
        {pool: (10 * seq_index + n,) for n, pool in enumerate(pools)} for seq_index in range(3)
    ]
    runner.apply(BlockChanges(grown=tables))
    runner.forward(
        [
            ScheduledSeq(prompt[:-1], 0, table)
            for prompt, table in zip(prompts, tables, strict=False)
        ]
    )
    runner.apply(
        BlockChanges(copies=[BlockCopy(pool, *tables[0][pool], *tables[2][pool]) for pool in pools])
    )
    prompts.append([*prompts[0][:-1], 5])
    sequences = zip(prompts, tables, strict=True)
    logits, _ = runner.forward(
        [ScheduledSeq(prompt[-1:], len(prompt) - 1, table, True) for prompt, table in sequences]
    )
    mx.eval(logits)
    assert not caplog.messages  # such as that a step could not be replayed
    mx.disable_compile()
    with mx.stream(mx.cpu):
        bfloat16_logits = mx.stack([reference(mx.array([tokens]))[0, -1] for tokens in prompts])
        reference.set_dtype(mx.float32)
        float32_logits = mx.stack([reference(mx.array([tokens]))[0, -1] for tokens in prompts])
        # As close to float32 as the plain path in bfloat16 is, within a factor.
        assert relative_error(logits, float32_logits) < min(
            1.5 * relative_error(bfloat16_logits, float32_logits), 0.06
        )


@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_the_engine_shares_copies_and_frees_pages(tiny, family):
    """A logit bias forces the tokens, so that rounding shows only in the logprobs."""
    model = tiny(family, dtype="bfloat16", head_dim=64)
    system = [n % 199 for n in range(270)]
    params = forced_token_params()
    shapes = [([*system, 1, 2], 6), ([*system, 3], 3), ([4, 5, 6], 5)]
    requests = [Request(n, tokens, count, params) for n, (tokens, count) in enumerate(shapes)]
    plan = plan_for(model, {"model.dtype": "bfloat16", "batch.prefill_step": 256})
    expected = run(start(plan)[0], requests)
    engine, _ = start(with_kernels(plan))
    assert is_paged(engine.executor.runner)
    outputs = run(engine, requests)
    assert outputs[1][0].cached_tokens == 256
    for actual, reference in zip(outputs.values(), expected.values(), strict=True):
        assert_same_distributions(actual, reference)
    engine.scheduler.drop_prompt_cache()
    engine.step()
    assert mx.get_active_memory() - engine.executor.allocator.weights_bytes < 100_000


def test_other_layers_keep_their_kernels_when_one_has_none():
    runner, _ = runner_and_reference("hybrid", 4, FastPathSettings(), linear_key_head_dim=24)
    assert [type(store).__name__ for store in runner.stores] == ["SlotStore", "PagedStore"]
