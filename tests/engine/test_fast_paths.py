"""The layer kinds, stores and optimizations that each tiny family gets.

The engine recognises layers by running mlx-lm's code, and falls back to a slower path if that code
changes. The output then stays right, so these tables are all that notices such an upgrade.
"""

import mlx.core as mx
import pytest

from launcher.cli.plan_view import print_plan
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.registry import backends_for
from launcher.engine.model import cache_adapters
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.sizing.slow_paths import find_slow_paths
from launcher.reports.explain import explain
from launcher.settings.schema import FastPathSettings
from tests.support.models import BASE, FAMILIES, JAMBA, build_model
from tests.support.plans import plan_for, start

PORTABLE = FastPathSettings(linear_kernels=None, paged_attention=None, compiled_decode=None)
CUDA = FastPathSettings(compiled_decode=False)

# Each family's kinds of cache, its portable stores, and its stores on CUDA.
STORES = {
    "dense": (["attention"] * 2, ["PageStore"], ["PagedStore"]),
    "biased": (["attention"] * 2, ["PageStore"], ["PagedStore"]),
    "moe": (["attention"] * 2, ["PageStore"], ["PagedStore"]),
    "sliding": (["attention"] * 2, ["PageStore"] * 2, ["PagedStore"] * 2),
    "capped": (["latent"] * 2, ["PageStore"], ["PagedStore"]),
    "sinks": (["attention"] * 2, ["PageStore"] * 2, ["PagedStore"] * 2),
    "mla": (["latent"] * 2, ["PageStore"], ["LatentStore"]),
    "sparse-mla": (["latent"] * 4, ["PageStore"] * 2, ["PageStore"] * 2),
    "hybrid": (
        ["recurrent", "attention"],
        ["SlotStore", "PageStore"],
        ["RecurrentStore", "PagedStore"],
    ),
    "mamba": (["recurrent"] * 2, ["SlotStore"], ["SlotStore"]),
    "mamba2": (["recurrent"] * 2, ["SlotStore"], ["RecurrentStore"]),
    "n-gram": (
        ["recurrent", *["latent"] * 4],
        ["SlotStore", "PageStore"],
        ["SlotStore", "PageStore"],
    ),
    "chunked": (["opaque"] * 4, ["SlotStore"], ["SlotStore"]),
}
# The families that do not batch everything.
LOST_BATCHING = {
    "capped": ["batched attention"],
    "n-gram": ["batched prefill"],
    "chunked": ["batching"],
}
# The indices of the latent and recurrent caches that can decode any subset of a batch at once.
TAKE_BATCHES = {
    "mla": [0, 1],
    "sparse-mla": [0, 1, 2, 3],
    "hybrid": [0],
    "mamba": [0, 1],
    "mamba2": [0, 1],
    "n-gram": [1, 2, 3, 4],
}

_ON_PORTABLE = {"merged projections", "compiled MLP"}
_ON_CUDA = {"matmul kernels", "merged projections"}
# Each family's optimizations on the portable backend, and on CUDA.
OPTIMIZATIONS = {
    "dense": (_ON_PORTABLE, _ON_CUDA | {"gated MLP"}),
    "biased": (_ON_PORTABLE, _ON_CUDA | {"gated MLP"}),
    "moe": (_ON_PORTABLE, _ON_CUDA | {"gated experts", "MoE routing"}),
    "sliding": (_ON_PORTABLE, _ON_CUDA | {"gated MLP"}),
    "capped": (_ON_PORTABLE, _ON_CUDA | {"gated MLP"}),
    "sinks": (_ON_PORTABLE, _ON_CUDA | {"gated experts", "MoE routing"}),
    "mla": (_ON_PORTABLE, _ON_CUDA | {"gated MLP", "gated experts", "MoE routing"}),
    "sparse-mla": (_ON_PORTABLE, _ON_CUDA | {"gated MLP", "gated experts", "MoE routing"}),
    "hybrid": (_ON_PORTABLE, _ON_CUDA | {"gated MLP", "gated delta prefill"}),
    "mamba": (set(), {"matmul kernels"}),
    "mamba2": (set(), {"matmul kernels"}),
    "n-gram": (_ON_PORTABLE, _ON_CUDA | {"gated MLP", "gated experts"}),
    "chunked": (_ON_PORTABLE, _ON_CUDA | {"gated MLP", "gated experts"}),
}


@pytest.fixture(autouse=True)
def kernels_are_never_compiled(monkeypatch):
    """Preparing a model runs it only lazily, so a kernel's outputs need nothing but a shape."""

    def zeros(_kernel, _inputs, shapes, dtypes, *_):
        return [mx.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    monkeypatch.setattr(Kernel, "__call__", zeros)


def runner_for(family, fast):
    model, _ = build_model(BASE | FAMILIES[family], "bfloat16")
    return ModelRunner(model, infer_cache_layout(model, None, None), backends_for(fast))


def store_names(runner):
    return [type(store).__name__ for store in runner.stores]


def slow_paths(folder, overrides=None, **machine):
    return explain(plan_for(folder, overrides, **machine))["model"]["slow_paths"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_stores_batching_and_optimizations(family):
    portable = runner_for(family, PORTABLE)
    cuda = runner_for(family, CUDA)
    cache_layout = portable.cache_layout
    kinds = [layer.kind for layer in cache_layout.layers]
    assert (kinds, store_names(portable), store_names(cuda)) == STORES[family]
    assert (portable.optimizations(), cuda.optimizations()) == OPTIMIZATIONS[family]

    assert cache_layout.batches == (family != "chunked")
    assert cache_layout.packs == (family not in ("chunked", "n-gram"))
    batched = [index for index, layer in enumerate(cache_layout.layers) if layer.takes_batches]
    assert batched == TAKE_BATCHES.get(family, [])
    lost = [path.lacks for path in find_slow_paths(cache_layout) if path.lacks != "kernel"]
    assert lost == LOST_BATCHING.get(family, [])


def test_attention_that_the_engine_cannot_reach_keeps_the_error_as_its_reason(monkeypatch):
    """This is what happens if mlx-lm's model files come to import attention in another way."""
    attention = cache_adapters.scaled_dot_product_attention
    monkeypatch.setattr(
        "mlx_lm.models.llama.scaled_dot_product_attention",
        lambda *args, **kwargs: attention(*args, **kwargs),
    )
    batching, kernel = find_slow_paths(runner_for("dense", PORTABLE).cache_layout)
    assert (batching.lacks, batching.num_layers) == ("batched attention", 2)
    assert batching.reason.startswith("its attention does not work on paged KV (TypeError: ")
    assert (kernel.lacks, kernel.reason) == (
        "kernel",
        "there is no kernel for its kind of attention",
    )


def test_explain_names_missing_kernels_only_where_kernels_exist(tiny):
    assert slow_paths(tiny("mla", dtype="bfloat16"), profile="gb10", hardware=None) == []
    folder = tiny("sparse-mla", dtype="bfloat16")
    assert slow_paths(folder) == []
    assert slow_paths(folder, profile="gb10", hardware=None) == [
        {"lacks": "kernel", "layers": 4, "reason": "there is no kernel for its kind of attention"}
    ]


@pytest.mark.parametrize("can_cut", [True, False])
def test_a_layer_without_a_kernel_leaves_the_others_in_a_graph(tiny, can_cut, monkeypatch):
    if not can_cut:
        monkeypatch.setattr(
            "launcher.engine.model.introspect.cache_layout.can_defer", lambda *_: False
        )
    folder = tiny(**JAMBA, dtype="bfloat16", seed=int(can_cut))
    plan = plan_for(folder, profile="gb10", hardware=None)
    assert plan.settings.fast.compiled_decode == can_cut
    lost = [(path["lacks"], path["layers"]) for path in explain(plan)["model"]["slow_paths"]]
    assert lost == [("kernel", 1)] + [("replayed step", 2)] * (not can_cut)
    assert slow_paths(folder) == []


def test_explain_prints_the_reason_under_the_verdict(tiny, capsys):
    print_plan(explain(plan_for(tiny("chunked"))), everything=False)
    headline, _ledger = capsys.readouterr().out.split("\n\n", 1)
    reason = "No batching for 4 layers: its ChunkedKVCache cannot be stored in pages."
    assert reason in headline.splitlines()


def test_explain_leaves_out_a_loss_that_a_kernel_avoids(tiny):
    folder = tiny("capped", dtype="bfloat16")
    assert slow_paths(folder, profile="gb10", hardware=None) == []
    (path,) = slow_paths(folder, {"fast.paged_attention": False}, profile="gb10", hardware=None)
    assert path["lacks"] == "batched attention"


@pytest.mark.parametrize(("family", "is_merged"), [("dense", True), ("mamba2", False)])
def test_the_engine_reports_merged_projections_only_if_the_model_has_some(tiny, family, is_merged):
    plan = plan_for(tiny(family))
    assert plan.settings.fast.fused_projections
    _, engine_info = start(plan)
    assert engine_info.settings["fast.fused_projections"] is is_merged
