"""Run a recurrent model through drafts that are partly rejected, against mlx-lm."""

import copy
import random

import mlx.core as mx

from launcher.engine.backends.registry import backends_for
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import BlockChanges, ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.memory.model_spec import RECURRENT_STATE
from launcher.settings.schema import FastPathSettings
from tests.support.cuda import relative_error
from tests.support.models import build_model, write_config
from tests.support.plans import plan_for

STOCK = FastPathSettings(**dict.fromkeys(FastPathSettings.model_fields))
KERNELS = STOCK.model_copy(update={"paged_attention": True})
GRAPHS = FastPathSettings()
SHORT_CONV = {
    "model_type": "lfm2",
    "layer_types": ("conv", "full_attention"),
    "norm_eps": 1e-5,
    "conv_bias": True,
    "conv_L_cache": 3,
    "block_dim": 64,
    "block_ff_dim": 128,
    "block_multiple_of": 32,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
}
MODELS = {
    "gated delta": ("hybrid", {"linear_num_value_heads": 4}),
    "mamba2": ("mamba2", {}),
    "mamba": ("mamba", {}),
    "short convolution": ("dense", SHORT_CONV),
}
# For each step and sequence: its sure tokens, its draft tokens and how many of those are accepted.
STEPS = [
    [(5, 0, 0), (1, 2, 1), (3, 0, 0)],  # the second verifies on empty state
    [(1, 3, 0), (1, 3, 3), (1, 0, 0)],
    [(1, 2, 1), (1, 1, 1), (1, 9, 7)],
    [(1, 0, 0), (1, 0, 0), (1, 0, 0)],
    [(1, 3, 2), (1, 2, 2), (1, 1, 1)],
    [(1, 2, 1), None, None],  # the others' accepted tokens wait
    [(1, 3, 2), None, None],
    [(10, 0, 0), (1, 0, 0), None],
    [(1, 1, 0), (1, 2, 1), (1, 2, 2)],
    "copy",
    [(1, 0, 0), (1, 0, 0), (1, 0, 0)],
]


def worst_error(tiny, tmp_path, name, dtype, fast):
    """Run `STEPS`, and compare the kept tokens' logits with mlx-lm's, which never saw the rest."""
    family, changes = MODELS[name]
    model, _ = build_model(write_config(tmp_path, family, **changes), dtype)
    reference = copy.deepcopy(model)
    reference.set_dtype(mx.float32)
    runner = ModelRunner(model, infer_cache_layout(model, None, None), backends_for(fast))
    model_spec = plan_for(tiny(family, **changes)).fit.model_spec
    assert model_spec.rolls_back
    blocks = BlockManager(model_spec)
    tables = [blocks.extend(blocks.empty, 64, 64, 64) for _ in range(3)]
    runner.apply(blocks.take_changes())
    kept_tokens = [[], [], []]
    kept_logits = [[], [], []]
    generator = random.Random(0)
    for step in STEPS:
        if step == "copy":
            tables = [blocks.copy_slot(table) for table in tables]
            runner.apply(blocks.take_changes())
            continue
        rows = {index: row for index, row in enumerate(step) if row}
        tokens = {i: generator.sample(range(320), row[0] + row[1]) for i, row in rows.items()}
        batch = [
            ScheduledSeq(tokens[i][:sure], len(kept_tokens[i]), tables[i], True, None, drafts)
            for i, (sure, drafts, _) in rows.items()
        ]
        input_ids = mx.array([token for ids in tokens.values() for token in ids], mx.uint32)
        logits, pending_state = runner.forward(batch, input_ids)
        mx.eval(logits, pending_state)
        commits = {}
        for index, (sure, drafts, accepted) in rows.items():
            kept_tokens[index] += tokens[index][: sure + accepted]
            kept_logits[index].append(logits[: sure + accepted])
            logits = logits[sure + drafts :]
            if drafts:
                commits[tables[index][RECURRENT_STATE][0]] = accepted
        runner.apply(BlockChanges(commits=commits))
    if runner.graph_runner:
        assert runner.graph_runner.fuses
        assert not runner.graph_runner.warnings
    errors = [
        relative_error(actual, expected)
        for tokens, logits in zip(kept_tokens, kept_logits, strict=True)
        for actual, expected in zip(
            mx.concatenate(logits), reference(mx.array([tokens]))[0], strict=True
        )
    ]
    return mx.array(errors).max().item()
