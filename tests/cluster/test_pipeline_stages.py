"""Split a model into pipeline stages, and run all of them in one process."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from launcher.engine.backends.registry import backends_for
from launcher.engine.model.loader import load_part
from launcher.engine.model.parallel.layer_ranges import find_layer_ranges
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.hardware.gauge import Reading
from tests.engine.test_parity import prompt
from tests.support.cluster import write_cluster
from tests.support.models import BASE, FAMILIES, build_model
from tests.support.plans import plan_for

GEMMA_4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ("sliding_attention", "full_attention") * 3,
    "sliding_window": 24,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
UNCUT = {"n-gram"}  # its embedding has state that belongs to no layer
CASES = {name: (name, {"num_hidden_layers": 4}) for name in FAMILIES if name not in UNCUT} | {
    "tied": ("dense", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "quantized": ("moe", {"num_hidden_layers": 4, "bits": 4}),
    "shared keys": ("dense", {**GEMMA_4, "num_kv_shared_layers": 2}),
}


def stages(plan, folder):
    """Yield a runner for each stage, in the order in which tokens pass through them."""
    for node in reversed(plan.cluster.nodes):
        model_spec = node.plan.fit.model_spec
        settings = node.plan.settings
        model, cache_layout = load_part(folder, model_spec, settings, lambda: Reading(None, None))
        assert (
            sum(array.nbytes for _, array in tree_flatten(model.parameters()))
            == model_spec.weights_bytes
        )
        portable = settings.fast.model_copy(update={"cpu_kernels": False})
        yield ModelRunner(model, cache_layout, backends_for(portable))


@pytest.mark.slow_unless("dense", "sliding", "mla", "moe", "hybrid")
@pytest.mark.parametrize("case", CASES)
def test_a_stage_for_each_layer_gives_the_whole_models_logits(tiny, tmp_path, case):
    family, changes = CASES[case]
    folder = tiny(family, **changes)
    tokens = prompt(40)
    plan = plan_for(
        profile=write_cluster(tmp_path, folder, [1] * (3 if case == "shared keys" else 4))
    )
    runners = list(stages(plan, folder))
    blocks = BlockManager(plan.cluster.model_spec)
    block_table = blocks.extend(blocks.empty, 40, 40, 40)
    logits = []
    changes = blocks.take_changes()
    for runner in runners:
        runner.apply(changes)
    for start, stop in ((0, 30), (30, 39), (39, 40)):
        activations = mx.array(tokens[start:stop], mx.uint32)
        for runner in runners:
            activations, _ = runner.forward(
                [ScheduledSeq(tokens[start:stop], start, block_table, True)], activations
            )
        logits.append(activations)
    whole = load_model(folder)[0]
    expected = whole(mx.array([tokens]), cache=make_prompt_cache(whole))[0]
    assert mx.allclose(mx.concatenate(logits), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("changes", "starts"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"num_kv_shared_layers": 2}, [0, 1, 2]),  # the last two read the keys of layers 2 and 3
        ({"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}, [0]),
    ],
)
def test_layers_that_share_more_than_the_hidden_state_stay_together(changes, starts):
    model, _ = build_model(BASE | GEMMA_4 | changes)
    assert [layer_range.layers.start for layer_range in find_layer_ranges(model)] == starts
