"""Whether one model fits a budget, and the advice that is given when it does not."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.memory_monitor import MemoryMonitor
from launcher.errors import DoesNotFit, SettingsError
from launcher.hardware.gauge import Reading
from launcher.reports.explain import explain
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.sizes import GIB
from tests.support.models import write_config
from tests.support.plans import MACHINE, plan_for

# Synthetic: 7 billion parameters, and a 4-bit hybrid of experts that takes 208 GiB.
MEDIUM = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "head_dim": 128}
MEDIUM |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
HUGE = MEDIUM | {
    "model_type": "qwen3_5_moe",
    "num_hidden_layers": 60,
    "full_attention_interval": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "linear_num_value_heads": 64,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 250000,
    "quantization": {"bits": 4, "group_size": 64},
}


@pytest.fixture(scope="module")
def medium(tmp_path_factory):
    write_config(folder := tmp_path_factory.mktemp("medium"), **MEDIUM)
    return folder


def on_mac(model, overrides=None, size=64, **asked):
    return plan_for(model, overrides, profile=f"m-series-{size}g", hardware=None, **asked)


def suggestions(plan):
    keys = {declaration.flag: key for key, declaration in DECLARATIONS.items()}
    keys["--context"] = "context"
    lines = re.findall(r"^  (--.*)$", plan.model.shortfall, re.M)
    return [
        {keys[flag]: value for flag, value in re.findall(r"(--\S+) (\S+)", line)} for line in lines
    ]


def test_a_209_gib_model_on_a_256_gb_mac(tmp_path):
    write_config(tmp_path, "hybrid", **HUGE)
    plan = on_mac(tmp_path, {"memory.utilization": 0.95}, 256)
    weights = plan.fit.weights_bytes
    assert 207 * GIB < weights < 210 * GIB
    assert plan.model.shortfall is None
    assert plan.settings.batch.prefill_step < 2048
    assert plan.settings.prompt_cache.limit == plan.fit.available_bytes(plan.fit.context_limit)
    assert sum(line.bytes for line in plan.model.ledger) <= plan.budget.bytes

    full = plan.budget.bytes - plan.fit.overhead_bytes  # scripted: the whole budget is in use
    config = EngineConfig.from_plan(plan)
    status = MemoryMonitor.of(config, lambda: Reading(plan.budget.bytes, 30 * GIB)).check(
        full, weights
    )
    assert not status.emergency
    assert status.ceiling_bytes >= plan.fit.available_bytes(plan.fit.context_limit)

    refused = on_mac(tmp_path, {"memory.utilization": 0.90}, 256)
    with pytest.raises(DoesNotFit, match=r"--gpu-memory-utilization 0\.9[45]"):
        refused.check_fits()


@settings(max_examples=40)
@given(
    gib=st.floats(11, 20),
    extra=st.fixed_dictionaries(
        {},
        optional={
            "prompt_cache.limit": st.sampled_from(["1G", "4G"]),
            "allocator.cache_limit": st.sampled_from([0, "2G"]),
            "batch.prefill_step": st.sampled_from([8, 8192]),
            "kv.max_context": st.sampled_from([100, 30000]),
            "kv.budget": st.sampled_from(["10M", "1G"]),
        },
    ),
)
def test_the_ledger_is_within_the_budget_or_every_suggestion_fits(medium, gib, extra):
    plan = on_mac(medium, {"memory.budget_gib": gib, **extra})
    for key, value in extra.items():
        assert plan.merged[key].value == DECLARATIONS[key].parse(value, "")
    if plan.model.shortfall is None:
        assert sum(line.bytes for line in plan.model.ledger) <= plan.budget.bytes
        assert plan.fit.holds(plan.settings.kv.max_context)
        return
    assert (
        f"{plan.budget.bytes:,} bytes" in plan.model.shortfall
        or "kv.budget" in plan.model.shortfall
    )
    assert suggestions(plan)
    for change in suggestions(plan):
        budget = {} if "memory.utilization" in change else {"memory.budget_gib": gib}
        assert on_mac(medium, budget | extra | change).model.shortfall is None, change


def test_advice_combines_changes_where_none_is_enough(medium):
    weights = on_mac(medium).fit.weights_bytes
    pool = weights + 2.5 * GIB  # 32,768 tokens take 4 GiB of KV, or 1.1 GiB in 4 bits
    machine = replace(MACHINE, device_bytes=int(pool), pool_bytes=int(pool), available_bytes=None)

    def plan(change):
        budget = {} if "memory.utilization" in change else {"memory.budget_gib": weights / GIB + 1}
        context = int(change.pop("context", 32768))
        return plan_for(medium, budget | change, hardware=machine, context=context)

    combined, shorter = suggestions(plan({}))
    assert (combined.keys(), combined["kv.bits"]) == ({"kv.bits", "memory.utilization"}, "4")
    assert plan(
        combined | {"memory.utilization": float(combined["memory.utilization"]) - 0.01}
    ).model.shortfall
    assert plan({"context": int(shorter["context"]) + 1}).model.shortfall
    assert plan(combined).model.shortfall is plan(shorter).model.shortfall is None


def test_advice_lowers_several_of_the_users_limits_at_once(medium):
    fixed = {"prompt_cache.limit": "8G", "model.draft": str(medium)}
    (change,) = suggestions(on_mac(medium, fixed, 24))
    assert change == {"prompt_cache.limit": "0", "model.draft": "none"}
    assert on_mac(medium, fixed | change, 24).model.shortfall is None
    assert "The pool is too small" in on_mac(medium, {}, 16).model.shortfall


def test_a_derived_prompt_cache_limit_shrinks_but_the_users_must_fit(medium):
    budget = {"memory.budget_gib": on_mac(medium).fit.weights_bytes / 0.9 / GIB}
    shrunk = on_mac(medium, budget)
    assert shrunk.model.shortfall is None
    assert shrunk.settings.prompt_cache.limit < shrunk.budget.bytes / 10
    assert on_mac(medium, budget | {"prompt_cache.limit": shrunk.budget.bytes // 5}).model.shortfall


def test_what_is_available_now_changes_no_setting_but_stops_a_start(medium):
    idle, busy = (
        plan_for(medium, hardware=replace(MACHINE, available_bytes=gib * GIB)) for gib in (16, 9)
    )
    assert idle.settings == busy.settings
    idle.check_runs()
    with pytest.raises(DoesNotFit, match="right now"):
        busy.check_runs()


def test_kv_options_are_accounted_for(medium):
    def cache(overrides):
        return explain(on_mac(medium, overrides, context=8192))["model"]["cache_bytes"]

    assert cache({}) == GIB
    assert cache({"kv.bits": 8}) == GIB * 17 // 32
    assert cache({"kv.max_size": 1024}) == GIB * (256 + 3072 + 256) // 8192  # in whole pages
    assert on_mac(medium, {"kv.budget": "1GiB"}).settings.kv.max_context == 8192


def test_float32_needs_openblas_and_room(tiny, medium):
    blas = replace(MACHINE, openblas="libopenblas.so.0")
    assert plan_for(tiny(dtype="bfloat16"), hardware=blas).settings.model.dtype == "float32"
    assert plan_for(medium, hardware=blas).settings.model.dtype == "bfloat16"
    without = plan_for(tiny(dtype="bfloat16"))
    assert (without.settings.model.dtype, without.settings.fast.openblas) == ("bfloat16", False)
    assert any("apt install libopenblas0" in warning for warning in without.warnings)
    assert plan_for(tiny("moe", dtype="bfloat16")).settings.model.dtype == "float32"


def test_parts_that_are_not_loaded_are_charged_only_with_media_tokens(tmp_path):
    write_config(
        tmp_path, vision_config={"hidden_size": 64, "depth": 2}, num_nextn_predict_layers=1
    )
    plain, media = (
        {line.name: line for line in on_mac(tmp_path, media_tokens=num_tokens).model.ledger}
        for num_tokens in (0, 100)
    )
    for name in ("vision encoder", "projectors", "multi-token prediction"):
        assert plain[name].bytes == 0 < plain[name].uncharged_bytes == media[name].bytes
    assert media["media tokens"].bytes > 0


def test_a_draft_needs_caches_that_roll_back_and_the_same_tokenizer(tiny, medium):
    names = [line.name for line in on_mac(tiny(), {"model.draft": str(tiny())}).model.ledger]
    assert {"draft model", "draft cache"} <= set(names)
    with pytest.raises(SettingsError, match="takes back rejected tokens"):
        on_mac(tiny("chunked"), {"model.draft": str(tiny())})
    with pytest.raises(SettingsError, match="same tokenizer"):
        on_mac(medium, {"model.draft": str(tiny(vocab_size=2000))})


def test_a_context_beyond_the_users_limit_does_not_fit(tiny):
    assert (
        "kv.max_context = 1000"
        in on_mac(tiny(), {"kv.max_context": 1000}, context=2000).model.shortfall
    )
