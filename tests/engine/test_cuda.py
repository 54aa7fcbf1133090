"""Each CUDA fast path against the plain path: on the GPU if there is one, else in an emulator."""

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import block_pool
from launcher.engine.backends.registry import backends_for
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.request import Request
from launcher.engine.protocol.scheduler_output import BlockChanges, BlockCopy, ScheduledSeq
from launcher.settings.schema import FastPathSettings
from tests.support.cuda import assert_same_distributions, device, error, steered  # noqa: F401
from tests.support.models import BASE, FAMILIES, build_model
from tests.support.plans import plan_for, run, start, with_kernels

pytestmark = pytest.mark.cuda


def runners(family, bits, fast, **changes):
    config = {**BASE, **FAMILIES[family], "head_dim": 64, "vocab_size": 64, **changes}
    model, plain = (build_model(config, "bfloat16", bits)[0] for _ in range(2))
    mx.eval(model.parameters())  # or a GPU's trace would include drawing the last layer's weights
    return ModelRunner(model, infer_cache_layout(model, None, None), backends_for(fast)), plain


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
    ],
)
def test_logits_of_whole_models(family, bits, fast, caplog):
    changes = {"num_experts_per_tok": 4} if family in ("moe", "sinks") else {}  # no routing to flip
    runner, plain = runners(family, bits, fast, **changes)
    assert is_paged(runner) == fast.paged_attention
    prompts = [[(7 * n + row) % 64 for n in range(length)] for row, length in enumerate((40, 2))]
    pools = {layer.pool for layer in runner.cache_layout.layers}
    tables = [{pool: (10 * row + n,) for n, pool in enumerate(pools)} for row in range(3)]
    runner.apply(BlockChanges(grown=tables))
    runner.forward(
        [ScheduledSeq(p[:-1], 0, table) for p, table in zip(prompts, tables, strict=False)]
    )
    runner.apply(BlockChanges(copies=[BlockCopy(p, *tables[0][p], *tables[2][p]) for p in pools]))
    prompts.append([*prompts[0][:-1], 5])
    rows = zip(prompts, tables, strict=True)
    logits, _ = runner.forward([ScheduledSeq(p[-1:], len(p) - 1, table, True) for p, table in rows])
    mx.eval(logits)
    assert not caplog.messages  # such as that a step could not be replayed
    mx.disable_compile()
    with mx.stream(mx.cpu):
        narrow = mx.stack([plain(mx.array([tokens]))[0, -1] for tokens in prompts])
        plain.set_dtype(mx.float32)
        exact = mx.stack([plain(mx.array([tokens]))[0, -1] for tokens in prompts])
        # As close to float32 as the plain path in bfloat16 is, within a factor.
        assert error(logits, exact) < min(1.5 * error(narrow, exact), 0.06)


@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_the_engine_shares_copies_and_frees_pages(tiny, family):
    """Biases fix the tokens, so that rounding shows only in their log-probabilities."""
    model, system = tiny(family, dtype="bfloat16", head_dim=64), [n % 199 for n in range(270)]
    options = steered()
    shapes = [([*system, 1, 2], 6), ([*system, 3], 3), ([4, 5, 6], 5)]
    requests = [Request(n, tokens, count, options) for n, (tokens, count) in enumerate(shapes)]
    plan = plan_for(model, {"model.dtype": "bfloat16", "batch.prefill_step": 256})
    expected = run(start(plan)[0], requests)
    engine, _ = start(with_kernels(plan))
    assert is_paged(engine.executor.runner)
    outputs = run(engine, requests)
    assert outputs[1][0].cached_tokens == 256
    for own, plain in zip(outputs.values(), expected.values(), strict=True):
        assert_same_distributions(own, plain)
    engine.scheduler.drop_prompt_cache()
    engine.step()
    assert mx.get_active_memory() - engine.executor.allocator.weights_bytes < 100_000


def test_a_layer_without_a_kernel_leaves_the_others_theirs():
    runner, _ = runners("hybrid", 4, FastPathSettings(), linear_key_head_dim=24)
    assert [type(store).__name__ for store in runner.stores] == ["SlotStore", "PagedStore"]
