"""When a plan loads a vision tower, what it charges for it, and what it says when it does not."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.errors import DoesNotFit, SettingsError
from launcher.memory.image_decoding import LIBRARY_BYTES
from launcher.memory.image_layouts import Size
from launcher.planner import Planner
from launcher.reports.fit import plan_cell
from launcher.settings.layers import flag_layer
from launcher.settings.profiles import load_profile
from tests.support.models import write_config
from tests.support.plans import MACHINE, plan_for, size_here
from tests.support.vision_models import FAMILIES, write_vision_config, write_vision_model

VISION_LINES = {
    "vision tower",
    "vision activations",
    "image pixels",
    "encoder state",
    "encoder cache",
    "image decoding",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A Qwen3-VL with no weights on disk, whose tower is large enough to matter."""
    folder = tmp_path_factory.mktemp("qwen3_vl")
    tower = {"hidden_size": 512, "intermediate_size": 2048, "depth": 12, "patch_size": 16}
    write_vision_config(folder, "qwen3_vl", vision=tower)
    return folder


def lines_of(plan):
    return {line.name: line for line in plan.model.ledger}


def test_a_tower_is_charged_before_its_weights_are_downloaded(model):
    plan = plan_for(model)
    lines = lines_of(plan)
    assert plan.settings.media.max_pixels == plan.fit.model_spec.vision.max_pixels == 2**21
    assert all(lines[name].bytes > 0 for name in VISION_LINES)
    assert lines["image decoding"].bytes == plan.settings.media.decode_memory + LIBRARY_BYTES
    assert "vision encoder" not in lines

    without = plan_for(model, {"media.vision": False})
    assert not (VISION_LINES & lines_of(without).keys() or without.fit.model_spec.vision)
    assert lines_of(without)["vision encoder"].uncharged_bytes > 0
    assert not any("Vision" in warning for warning in without.warnings)


def test_the_largest_image_that_the_ledger_names_fits_and_a_larger_one_does_not(model):
    budget = {"memory.budget_gib": 1.5, "media.vision": True}
    plan = plan_for(model, budget)
    largest = plan.fit.largest_image()
    assert f"has {largest:,} pixels" in lines_of(plan)["vision activations"].basis
    plan_for(model, budget | {"media.max_pixels": largest}).check_fits()
    with pytest.raises(DoesNotFit):
        plan_for(model, budget | {"media.max_pixels": largest * 5 // 4}).check_fits()


def test_a_picture_and_a_prefill_share_one_reservation(model):
    plan = plan_for(model)
    lines = lines_of(plan)
    shared_bytes = lines["prefill activations"].bytes + lines["vision activations"].bytes
    assert shared_bytes == plan.fit.costs.encoding_bytes(2048)


def test_fit_says_where_vision_is_off(model):
    planner = Planner(MACHINE, load_profile("cpu"), (), {}, size_here)
    for gib, expected in ((4, 2**21), (0.375, 0)):
        flags = flag_layer({"model.name": str(model), "memory.budget_gib": gib})
        cell, _ = plan_cell(planner.with_layer(flags))
        assert (cell["fits"], cell["max_image_pixels"]) == (True, expected)


def test_a_short_context_lowers_the_pixels_and_says_so(model):
    plan = plan_for(model, {"kv.max_context": 2048})
    assert plan.fit.model_spec.vision.max_tokens == 1024
    assert any("scaled down to 1,048,576 pixels" in warning for warning in plan.warnings)


def test_a_smaller_budget_takes_smaller_images_and_then_none(model):
    plans = [plan_for(model, {"memory.budget_gib": gib / 8}) for gib in (16, 7, 3)]
    for plan in plans:
        plan.check_fits()
    roomy, tight, tiny = plans
    assert tight.settings.media.max_pixels < roomy.settings.media.max_pixels
    assert not (tiny.settings.media.vision or tiny.fit.model_spec.vision)
    assert (
        "Vision is off, so the model sees no images: it does not fit the budget." in tiny.warnings
    )


def test_a_tower_that_nobody_asked_for_leaves_an_agent_its_context(tmp_path):
    tower = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 12, "patch_size": 16}
    text = {"max_position_embeddings": 262144, "num_hidden_layers": 48}
    write_vision_config(tmp_path, "qwen3_vl", text, tower)
    has_vision = set()
    for quarters in range(3, 13):
        budget = {"memory.budget_gib": quarters / 4}
        plan = plan_for(tmp_path, budget)
        text_only = plan_for(tmp_path, budget | {"media.vision": False})
        assert plan.fit.longest_context() >= min(65536, 0.75 * text_only.fit.longest_context())
        has_vision.add(plan.settings.media.vision)
    assert has_vision == {False, True}


def test_several_models_share_one_decoder_and_start_without_it_if_they_must(model):
    tables = {"models.one.name": str(model), "models.two.name": str(model)}
    roomy, tiny = (plan_for(None, tables | {"memory.budget_gib": gib}) for gib in (8, 0.42))
    for plan, has_vision in ((roomy, True), (tiny, False)):
        plan.check_fits()
        assert ("image decoding" in {line.name for line in plan.multi_model.ledger}) == has_vision
        for entry in plan.multi_model.members:
            assert bool(entry.plan.fit.model_spec.vision) == has_vision
            assert "image decoding" not in lines_of(entry.plan)


def test_a_tower_that_is_not_supported_is_off_unless_it_is_asked_for(tmp_path):
    config = write_vision_config(tmp_path, "qwen2_5_vl")
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen2_vl"}))
    reason = "the tower of qwen2_vl models is not supported"
    assert plan_for(tmp_path).fit.model_spec.vision_off_reason == reason
    with pytest.raises(SettingsError, match=reason):
        plan_for(tmp_path, {"media.vision": True})


def test_an_install_without_mlx_vlm_says_how_to_add_it(tmp_path, monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name)

    monkeypatch.setattr("launcher.engine.model.multimodal.mlx_vlm_compat.import_module", missing)
    write_vision_config(tmp_path, "mistral3")
    plan = plan_for(tmp_path)
    plan.check_fits()
    assert any("[vision]" in warning for warning in plan.warnings)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_picture_is_resized_within_the_limits(tmp_path, family):
    from launcher.engine.model.multimodal.registry import new_tower

    layout = new_tower(tmp_path, write_vision_config(tmp_path, family)).traits.layout
    sides = st.integers(1, 40) | st.integers(1, 20000)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(sides, sides, st.integers(layout.min_pixels, min(layout.max_pixels, 2**16)))
    def check(width, height, max_pixels):
        size = layout.resized(Size(width, height), max_pixels)
        assert 0 < size.pixels <= max_pixels
        num_tokens = layout.placeholder(size).count(layout.image_token)
        assert num_tokens == layout.num_tokens(size) <= layout.max_tokens(max_pixels)

    check()


def test_among_several_models_a_share_holds_the_tower(model, tmp_path):
    write_config(tmp_path)
    models = {"models.sees.name": str(model), "models.reads.name": str(tmp_path)}
    plan = plan_for(None, models | {"memory.budget_gib": 6})
    plan.check_fits()
    sees, reads = (member.plan for member in plan.multi_model.members)
    assert sees.fit.model_spec.vision.max_pixels == 2**21
    assert not reads.fit.model_spec.vision


@pytest.mark.e2e
def test_a_cluster_runs_without_the_tower_and_says_so(tmp_path):
    write_vision_model(tmp_path, "qwen3_vl")
    cluster = {"cluster.nodes": "127.0.0.1:7001,127.0.0.1:7002", "cluster.split": "pipeline"}
    plan = plan_for(tmp_path, cluster)
    assert not any(node.plan.fit.model_spec.vision for node in plan.cluster.nodes)
    assert any("a cluster cannot run a tower" in warning for warning in plan.warnings)
    with pytest.raises(SettingsError, match="a cluster cannot run a tower"):
        plan_for(tmp_path, cluster | {"media.vision": True})
