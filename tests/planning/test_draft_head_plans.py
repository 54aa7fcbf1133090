"""When a plan uses a draft head, what it charges for it, and what it says when it does not."""

import json
from functools import partial

import pytest

from launcher.errors import LaunchError, SettingsError
from launcher.reports.explain import explain
from launcher.reports.export import export
from launcher.settings.sizes import GIB
from launcher.tuning.candidates import axes
from launcher.tuning.workloads import Workload
from tests.support import heads
from tests.support.models import write_config, write_model
from tests.support.plans import plan_for


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    model = heads.write_target(root / "model", "qwen")
    heads.put_inside(root / "inside", model, heads.write_head(root / "head", "qwen"))
    return root


def lines_of(plan):
    return {line.name: line for line in plan.model.ledger}


def head_warnings(plan):
    return [warning for warning in plan.warnings if "draft head" in warning]


def test_a_heads_weights_and_kv_are_charged(root):
    without = lines_of(plan_for(root / "model", context=1024))
    head_bytes = sum(array.nbytes for array in heads.read_tensors(root / "head").values())
    for plan in (
        plan_for(root / "model", {"model.draft": str(root / "head")}, context=1024),
        plan_for(root / "inside", context=1024),
    ):
        lines = lines_of(plan)
        assert lines["draft head"].bytes == head_bytes
        assert lines["weights"].bytes == without["weights"].bytes
        assert lines["full KV"].bytes == 2 * without["full KV"].bytes  # one layer more
        assert lines["draft head activations"].bytes > 0
        assert "multi-token prediction" not in lines


def test_no_mtp_leaves_the_head_unloaded(root):
    plan = plan_for(root / "inside", {"model.mtp": False})
    lines = lines_of(plan)
    assert "draft head" not in lines
    assert "model.mtp is off" in lines["multi-token prediction"].basis
    assert not head_warnings(plan)


def test_a_model_that_fits_only_without_its_head_still_starts(root):
    ample = plan_for(root / "inside", {"model.mtp": False, "kv.max_context": 4096}).fit
    needed_bytes = ample.budget_bytes - ample.spare_bytes(4096)
    fixed = {
        "kv.max_context": 4096,
        "server.queue_memory": ample.settings.server.queue_memory,
        "server.grammar_memory": ample.settings.server.grammar_memory,
    }
    plan = plan_for(root / "inside", {**fixed, "memory.budget_gib": (needed_bytes + 9999) / GIB})
    plan.check_fits()
    assert not plan.settings.model.mtp
    assert "does not fit" in head_warnings(plan)[0]


def test_a_release_that_was_converted_without_its_head_says_so(tiny):
    (warning,) = head_warnings(plan_for(tiny("hybrid", mtp_num_hidden_layers=1)))
    assert "converted without it" in warning
    assert "--draft-model" in warning


def test_a_broken_head_inside_a_checkpoint_is_left_off(root, tmp_path):
    head = heads.write_head(tmp_path / "head", "qwen")
    tensors = heads.read_tensors(head)
    del tensors["norm.weight"]
    heads.save(head, {}, tensors)
    plan = plan_for(heads.put_inside(tmp_path / "inside", root / "model", head))
    assert "draft head" not in lines_of(plan)
    assert "norm.weight" in head_warnings(plan)[0]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("dense", {}, "and this one is llama"),
        ("hybrid", {"hidden_size": 128}, "whose hidden_size is 64, and this one's is 128"),
    ],
)
def test_a_head_for_another_model_is_refused(root, tmp_path, family, changes, cause):
    with pytest.raises(SettingsError, match=f"is a Qwen MTP head, but .*{cause}"):
        plan_for(write_model(tmp_path, family, **changes), {"model.draft": str(root / "head")})


@pytest.mark.parametrize("case", ["qwen", "gemma", "glm", "dflash"])
def test_a_head_that_is_named_as_the_model_is_sized_roughly_and_not_served(tmp_path, case):
    (tmp_path / "config.json").write_text(json.dumps(heads.CASES[case][1]))
    plan = plan_for(tmp_path)
    model = explain(plan)["model"]
    assert (model["rough"], model["servable"], model["slow_paths"]) == (True, False, [])
    with pytest.raises(LaunchError, match=r"is a draft head .* with --draft-model\.$"):
        plan.check_runs()


def test_a_head_is_not_blamed_for_a_model_that_mlx_lm_cannot_load(root, tmp_path):
    write_config(tmp_path, model_type="unheard_of")
    plan = plan_for(tmp_path, {"model.draft": str(root / "head")})
    assert plan.model.problem.startswith(f"mlx-lm cannot load {tmp_path}")
    assert not head_warnings(plan)


def test_a_head_is_sized_from_its_configuration_alone(root, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(heads.CASES["qwen"][1]))
    sizes = [
        lines_of(plan_for(root / "model", {"model.draft": str(folder)}))["draft head"].bytes
        for folder in (tmp_path, root / "head")
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.e2e
def test_a_cluster_refuses_a_named_head_and_leaves_one_inside_off(root):
    cluster = {"cluster.nodes": "127.0.0.1:7001,127.0.0.1:7002", "cluster.split": "tensor"}
    with pytest.raises(SettingsError, match="a cluster cannot run one"):
        plan_for(root / "model", {**cluster, "model.draft": str(root / "head")})
    plan = plan_for(root / "inside", cluster)
    assert not any(node.plan.fit.model_spec.draft_head for node in plan.cluster.nodes)
    assert "a cluster cannot run one" in head_warnings(plan)[0]


def test_tune_tries_the_depth_first_and_only_where_something_drafts(root):
    workload = Workload("uniform", 1)
    assert "model.draft_tokens" not in axes(plan_for(root / "model"), workload)
    plan = plan_for(root / "inside")
    assert next(iter(axes(plan, workload).items())) == ("model.draft_tokens", [3, 5, 7, 2, 1])
    assert axes(plan, Workload("uniform", 8))["model.draft_tokens"] == [3, 2, 1]
    assert "model.draft_tokens" not in axes(plan, Workload("uniform", 17))


def test_a_head_is_not_exported_as_mlx_lms_draft_model(root):
    text = export(plan_for(root / "model", {"model.draft": str(root / "head")}), "mlx-lm")
    assert "--draft-model" not in text
    assert "# - model.draft (" in text


@pytest.mark.parametrize(
    ("requires", "more"),
    [("{ context = 2048, concurrency = 4 }", {}), ("{}", {"batch.prefill_step": 2048})],
)
def test_a_head_leaves_a_share_what_it_was_computed_for(root, tmp_path, requires, more):
    (profile := tmp_path / "team.toml").write_text(f'extends = "cpu"\nrequires = {requires}\n')
    flags = {"models.chat.name": str(root / "inside"), "models.other.name": str(root / "model")}
    flags |= {"models.chat.default": True, **more}
    build = partial(plan_for, None, profile=profile)
    without = build(flags | {"model.mtp": False}).fit
    if more:
        needed_bytes = without.budget_bytes - without.spare_bytes(2048, 2048)
    else:
        needed_bytes = without.budget_bytes - without.spare_bytes(2048, requests=4)
    plan = build(flags | {"models.chat.max_memory": needed_bytes + 9999})
    plan.check_fits()
    assert more or plan.fit.holds(2048, 4)
    assert build(flags).fit.model_spec.draft_head and not plan.fit.model_spec.draft_head
