"""Planning a cluster, on a machine that is none of its nodes."""

import json

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from launcher.engine.distributed.config_fingerprint import differences
from launcher.engine.distributed.process_group import link_variables
from launcher.errors import DoesNotFit, SettingsError
from launcher.memory.costs import estimate_costs
from launcher.planning.cluster.costs import ClusterCosts
from launcher.planning.cluster.plan import longest_together
from launcher.reports.explain import explain
from launcher.settings.profiles import load_profile
from launcher.settings.sizes import GIB, MIB
from tests.support.cluster import write_cluster
from tests.support.commands import ROOT, launch
from tests.support.models import write_config
from tests.support.plans import plan_for

LLAMA_70B = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "head_dim": 128},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256},
    **{"max_position_embeddings": 131072, "quantization": {"group_size": 64, "bits": 8}},
}
QWEN_235B = {
    **{"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94},
    **{"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
    **{"num_experts": 128, "num_experts_per_tok": 8, "max_position_embeddings": 40960},
    **{"family": "moe", "quantization": {"group_size": 64, "bits": 4}},
}
MACS = [{"profile": "m-series-64g"}, {"profile": "m-series-48g"}]
GB10S = [{"profile": "gb10-122g"}] * 2
REMOTE = [{"address": f"192.0.2.{n}:7100"} for n in (1, 2)]  # only ever planned
AT_7100 = {"address": "127.0.0.1:7100"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    write_config(folder := tmp_path_factory.mktemp("70b"), **LLAMA_70B)
    return folder


def layers(plan):
    return [node.plan.fit.model_spec.layers for node in plan.cluster.nodes]


def test_a_model_that_fits_on_neither_mac_is_shared_unevenly(large, tmp_path):
    assert plan_for(large, profile="m-series-64g", hardware=None).model.shortfall
    plan = plan_for(profile=write_cluster(tmp_path, large, MACS, "m-series"))
    document = explain(plan)
    plan.check_fits()
    first, second = document["nodes"]
    assert second["layers"] + first["layers"] == list(range(80))
    assert len(first["layers"]) > len(second["layers"]) > 25
    weights = [node["model"]["weights_bytes"] for node in document["nodes"]]
    assert sum(weights) == document["model"]["weights_bytes"]
    for node in (first, second):
        assert node["hardware"]["simulated"] and node["hardware"]["backend"] == "metal"
        assert sum(line["bytes"] for line in node["ledger"]) <= node["budget"]["bytes"]
        assert "cluster links" in [line["name"] for line in node["ledger"]]
        assert node["settings"]["kv.max_context"]["value"] == document["model"]["max_context"]
    assert 256 < document["model"]["max_context"] < 131072
    assert [node["limits_context"] for node in (first, second)].count(True) == 1


def test_more_for_the_node_that_is_named_lengthens_the_context(large, tmp_path):
    def planned(budgets):
        nodes = [{"budget_gib": gib} for gib in budgets]
        return plan_for(profile=write_cluster(tmp_path, large, nodes, "m-series-64g")).cluster

    budgets = [45.0, 34.0]
    before = planned(budgets)
    budgets[before.limiting] += 0.25
    assert planned(budgets).max_context > before.max_context


def test_every_rank_comes_to_the_same_split_whatever_its_own_flags(tiny, tmp_path):
    profile = write_cluster(tmp_path, tiny(num_hidden_layers=6), (2, 1, 3))
    flags_by_rank = [
        {},
        {"cluster.rank": 1, "memory.budget_gib": 8},
        {"cluster.rank": 2, "server.port": 1},
    ]
    plans = [plan_for(None, flags, profile=profile) for flags in flags_by_rank]
    assert [plan.cluster.terms for plan in plans[1:]] == [plans[0].cluster.terms] * 2
    assert layers(plans[0]) == [range(4, 6), range(3, 4), range(3)]
    assert [plan.budget.bytes for plan in plans] == [2 * GIB, 8 * GIB, 3 * GIB]
    assert [plan.hardware.simulated for plan in plans] == [True, False, False]


def test_a_draft_model_or_a_budget_that_one_rank_lacks_is_named(tiny, tmp_path):
    profile = write_cluster(tmp_path, tiny(), (1, 2))
    ours = plan_for(None, {"model.draft": str(tiny(seed=1))}, profile=profile).cluster.terms
    profile.write_text(profile.read_text().replace("budget_gib = 2", "budget_gib = 3"))
    assert differences(plan_for(profile=profile).cluster.terms, ours, 1) == (
        "model.draft is None there and given on rank 1; "
        "budget_gib of rank 1 is 3.0 there and 2.0 on rank 1"
    )


def test_a_node_has_its_own_profile_above_the_clusters(tiny, tmp_path):
    (tmp_path / "desk.toml").write_text('extends = "cuda"\nmemory.host_reserve = "3GiB"')
    nodes = [{"profile": "desk.toml"}, {"profile": "m-series-16g"}]
    profile = write_cluster(tmp_path, tiny(), nodes, memory={"host_reserve": "2GiB"})
    plans = [node.plan for node in plan_for(profile=profile).cluster.nodes]
    assert [plan.settings.memory.host_reserve for plan in plans] == [3 * GIB, 2 * GIB]
    assert [plan.hardware.backend.name for plan in plans] == ["cuda", "metal"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("line", ["kv.bits = 8", 'model.name = "a/b"', 'cluster.split = "tensor"'])
def test_a_node_may_not_have_its_own_value_of_a_shared_setting(tiny, tmp_path, rank, line):
    (tmp_path / "desk.toml").write_text(f'extends = "cpu"\nbatch.parallel = 2\n{line}')
    nodes = [{"profile": "desk.toml"} if index == rank else 1 for index in range(2)]
    with pytest.raises(SettingsError, match=rf"^{line.split()[0]}: .*rank {rank} has \S+ = .*desk"):
        plan_for(profile=write_cluster(tmp_path, tiny(), nodes))


@pytest.mark.parametrize(
    ("flags", "context", "advice"),
    [({"kv.budget": "10KiB"}, None, "Raise kv.budget, or leave it out."), ({}, 9999, "Use fewer.")],
)
def test_a_larger_budget_is_not_advised_where_it_would_not_help(
    tiny, tmp_path, flags, context, advice
):
    plan = plan_for(None, flags, profile=write_cluster(tmp_path, tiny(), (1, 1)), context=context)
    assert plan.model.shortfall.endswith(advice)


def test_the_node_that_is_too_small_is_named(large, tmp_path):
    nodes = [{"budget_gib": 80}, {"budget_gib": 1}]
    with pytest.raises(DoesNotFit, match=r"^On rank 1 \(127.*more than the budget of 1.00 GiB"):
        plan_for(profile=write_cluster(tmp_path, large, nodes, "m-series-128g")).check_fits()


def test_a_tensor_split_halves_the_layers_and_their_caches(large, tmp_path):
    cluster = {"split": "tensor", "transport": "nccl"}
    plan = plan_for(profile=write_cluster(tmp_path, large, GB10S, cluster=cluster))
    whole = plan.cluster.model_spec
    part = plan.fit.model_spec
    assert 0.5 < part.weights_bytes / whole.weights_bytes < 0.52
    assert 2 * part.cache_bytes(1024, 1) == whole.cache_bytes(1024, 1)
    assert plan.settings.fast.paged_attention and not plan.settings.fast.compiled_decode
    assert any("nccl" in warning and "never been run" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("nodes", "batches"),
    [(GB10S, 1), ([node | address for node, address in zip(GB10S, REMOTE, strict=True)], 2)],
)
def test_ranks_on_one_gpu_take_turns(tiny, tmp_path, nodes, batches):
    plan = plan_for(profile=write_cluster(tmp_path, tiny(dtype="bfloat16"), nodes))
    assert plan.settings.cluster.batches == batches
    assert all(node.plan.settings.fast.compiled_decode for node in plan.cluster.nodes)


@pytest.mark.parametrize(
    ("nodes", "flags", "words"),
    [
        ([1], {}, "a list of 2 to 32 nodes"),
        ([1, 1, 1], {}, "cannot be cut into 3: it has 2 layers. Use 2 nodes"),
        ([1, {"address": "::1:7100"}], {}, "address of rank 1: it is not an IPv4"),
        ([1, {"address": "127.0.0.1"}], {}, "address of rank 1"),
        ([{"address": "127.0.0.1:7100"}] * 2, {}, "two nodes have the same address"),
        ([1, {"address": "127.1:7100"}], {}, "address of rank 1: Expected 4 octets"),
        ([1, {"address": "127.0.0.256:7100"}], {}, "address of rank 1: Octet 256"),
        ([AT_7100, {"address": "localhost:7100"}], {}, r"rank 1 \(loc.* the port of rank 0"),
        ([AT_7100, 1], {"server.port": 7100}, "server.port = 7100 .* the port of rank 0"),
        ([1, AT_7100], {"cluster.link_port": 7100}, "link_port = 7100 .* the port of rank 1"),
        (REMOTE, {"server.host": "0.0.0.0", "server.port": 7100}, "the port of rank 0"),
        ([1, 1], {"cluster.link_port": 9, "server.port": 9}, "the port of cluster.link_port"),
        ([1, 1], {"cluster.batches": 33}, "Use 32 or fewer"),
        ([1, {"budget": 4}], {}, "budget of rank 1: unknown key. Did you mean budget_gib"),
        ([1, -1], {}, "budget_gib of rank 1"),
        ([1, 17], {}, "rank 1 in .*17 GiB is more than the pool"),
        ([1, {"profile": "gb11"}], {}, "'gb11' is no shipped profile.*gb10"),
        ([1, REMOTE[0]], {}, "cannot reach a loopback address"),
        ([1, 1], {"cluster.rank": 2}, "no rank 2 among 2 nodes"),
        ([1, 1], {"prompt_cache.disk": "1GiB"}, "in memory only"),
        ([1, 1], {"cluster.transport": "nccl"}, "needs the cuda backend"),
        (GB10S, {"cluster.transport": "nccl"}, "Use ring, or cluster.split = tensor"),
        (MACS, {"cluster.transport": "jaccl"}, "needs `devices` for rank 0"),
        ([1, 1, 1], {"cluster.split": "tensor"}, "4 heads with 2 KV heads do not divide among 3"),
        ([1, MACS[0]], {"cluster.split": "tensor"}, "run on cpu and metal"),
        ([1, 1], {"cluster.split": "tensor", "cluster.batches": 2}, "the same batch"),
    ],
)
def test_what_cannot_work_is_refused_by_the_plan(tiny, tmp_path, nodes, flags, words):
    with pytest.raises(SettingsError, match=words):
        plan_for(None, flags, profile=write_cluster(tmp_path, tiny(), nodes))


def test_other_refusals(tiny, tmp_path):
    with pytest.raises(SettingsError, match=r"cannot shard gemma3_text models. Use pipeline"):
        profile = write_cluster(tmp_path, tiny("sliding"), (1, 1))
        plan_for(None, {"cluster.split": "tensor"}, profile=profile)
    with pytest.raises(SettingsError, match="a cluster serves one model"):
        plan_for(None, {"models.a.name": str(tiny())}, profile=profile)
    with pytest.raises(SettingsError, match="there is no cluster here"):
        plan_for(tiny(), {"cluster.rank": 1})


def test_a_node_in_single_brackets_gets_the_fix(tiny, tmp_path):
    profile = tmp_path / "pair.toml"
    profile.write_text('[cluster.nodes]\naddress = "127.0.0.1:7100"\n')
    with pytest.raises(SettingsError, match=r"\[\[cluster.nodes]], in double brackets"):
        plan_for(tiny(), profile=str(profile))


def test_a_start_needs_a_rank_and_beyond_loopback_a_key(tiny, tmp_path):
    profile = write_cluster(tmp_path, tiny(), REMOTE)
    with pytest.raises(SettingsError, match="add --rank N"):
        plan_for(profile=profile).check_runs()
    with pytest.raises(SettingsError, match="Set LAUNCH_CLUSTER__KEY"):
        plan_for(None, {"cluster.rank": 1}, profile=profile).check_runs()
    environ = {"LAUNCH_CLUSTER__KEY": "open sesame"}
    plan = plan_for(None, {"cluster.rank": 1}, profile=profile, environ=environ)
    plan.check_runs()
    assert "sesame" not in json.dumps([explain(plan), plan.cluster.terms])


def test_the_variables_of_the_transports_that_cannot_run_here(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.net_if_addrs", dict)  # this machine may have such an address
    devices = [["", "rdma_en2"], ["rdma_en3", ""]]
    nodes = [
        mac | address | {"devices": names}
        for mac, address, names in zip(MACS, REMOTE, devices, strict=True)
    ]
    profile = write_cluster(tmp_path, tiny(), nodes, cluster={"transport": "jaccl", "rank": 1})
    cluster = plan_for(profile=profile, hardware=None).settings.cluster
    file = tmp_path / "nodes"
    assert link_variables(cluster, 7101, file) == {
        "MLX_RANK": "1",
        "MLX_JACCL_COORDINATOR": "192.0.2.1:7101",
        "MLX_IBV_DEVICES": str(file),
    }
    assert json.loads(file.read_text()) == [[None, "rdma_en2"], ["rdma_en3", None]]
    assert link_variables(cluster.model_copy(update={"transport": "nccl"}), 7101, file) == {
        "MLX_RANK": "1",
        "MLX_WORLD_SIZE": "2",
        "NCCL_HOST_IP": "192.0.2.1",
        "NCCL_PORT": "7101",
    }


@examples(max_examples=60)
@given(
    cut=st.integers(1, 5),
    rooms=st.lists(st.integers(MIB, 64 * GIB), min_size=2, max_size=2),
    context=st.integers(1, 4096),
    requests=st.integers(1, 8),
)
def test_what_the_scheduler_counts_covers_every_node(
    tiny, tmp_path_factory, cut, rooms, context, requests
):
    model = tiny("hybrid", num_hidden_layers=6)
    plan = plan_for(profile=write_cluster(tmp_path_factory.getbasetemp(), model, (1, 1)))
    whole = plan.cluster.model_spec
    backend = plan.hardware.backend
    parts = whole.part(whole.segments[cut:]), whole.part(whole.segments[:cut])
    costs = [estimate_costs(part, backend, plan.settings.fast) for part in parts]
    together = ClusterCosts.of(costs, rooms)
    counted = together.request_bytes(context, 64, requests) / rooms[0]
    for node_costs, capacity in zip(costs, rooms, strict=True):
        assert node_costs.request_bytes(context, 64, requests) / capacity <= counted * (1 + 1e-9)
        cap = node_costs.model_spec.cache_bytes(context, 64) - 1
        assert together.count_cap(cap) < together.model_spec.cache_bytes(context, 64)


@pytest.mark.e2e
def test_explain_check_and_fit_take_the_whole_cluster(large, tmp_path):
    profile = write_cluster(
        tmp_path, large, MACS, "m-series", requires={"concurrency": 4, "context": 8192}
    )
    shown = launch("explain", "--profile", profile).stdout
    assert "limits the context" in shown and "Rank 0, one request" in shown
    assert "Apple silicon, 48 GB" in shown and "Rank 1, one request" in shown
    checked = launch("check", profile)
    assert checked.returncode == 3 and "4 requests of 8,192 tokens do not fit" in checked.stdout
    assert checked.stdout.count("has layers") == 2 and "It limits the context" in checked.stdout
    (model,) = json.loads(launch("fit", large, "--profile", profile, "--json").stdout)["models"]
    assert model["machines"][0]["fits"] and round(model["weights_bytes"] / 1e9) == 75
    assert "works on one machine" in launch("generate", "a", "--profile", profile).stderr


@pytest.mark.parametrize(
    ("example", "shape", "gigabytes"), [("two-gb10s", QWEN_235B, 132), ("two-macs", LLAMA_70B, 75)]
)
def test_an_example_holds_a_model_that_no_node_would(tmp_path, example, shape, gigabytes):
    write_config(tmp_path, **shape)
    profile = load_profile(str(ROOT / "examples" / f"{example}.toml"))
    plan = plan_for(tmp_path, profile=profile.path, context=profile.requires.context)
    plan.check_fits()
    estimates = [node.plan.fit for node in plan.cluster.nodes]
    whole = plan.cluster.model_spec
    assert (
        longest_together(estimates, profile.requires.concurrency or 1) >= profile.requires.context
    )
    assert round(whole.weights_bytes / 1e9) == gigabytes
    assert all(
        estimate.budget_bytes < whole.weights_bytes + estimate.overhead_bytes
        for estimate in estimates
    )
