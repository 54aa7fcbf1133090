"""Plans for several models."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import DoesNotFit, Generator, SettingsError, explain
from launcher.errors import LaunchError
from launcher.planning.model_warning import ModelWarning
from launcher.planning.multi_model import shares
from launcher.planning.multi_model.aliases import default_for, match_alias
from launcher.planning.multi_model.needs import USEFUL_CONTEXT
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.sizes import GIB
from tests.support.models import write_config
from tests.support.plans import MACHINE, plan_for
from tests.support.pooling_models import write_embedder

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 128, "num_key_value_heads": 4}


@pytest.fixture(scope="module")
def plan_models(tmp_path_factory):
    """Return a function that plans three models. Two have 2.4 GiB of weights, and "small" 0.4."""
    root = tmp_path_factory.mktemp("models")
    folders = {}
    for name, family, layers in (
        ("large", "dense", 24),
        ("other", "sliding", 24),
        ("small", "hybrid", 4),
    ):
        sizes = WIDE | {"num_hidden_layers": layers, "max_position_embeddings": 2**17}
        write_config(root / name, family, torch_dtype="bfloat16", **sizes)
        folders[f"models.{name}.name"] = str(root / name)

    def plan(gib, more=None, profile="m-series-128g", hardware=None, **asked):
        flags = folders | ({"memory.budget_gib": gib} if gib else {}) | (more or {})
        return plan_for(None, flags, profile=profile, hardware=hardware, **asked)

    return plan


def contexts(plan):
    return {entry.name: entry.plan.settings.kv.max_context for entry in plan.multi_model.members}


def test_the_budget_decides_which_models_fit_together(plan_models):
    assert plan_models(16).multi_model.together == (("large", "other", "small"),)
    assert plan_models(6).multi_model.together == (("large", "small"), ("other", "small"))
    assert plan_models(3.6).multi_model.together == (("large",), ("other",), ("small",))


@settings(max_examples=20)
@given(
    st.integers(35, 230),
    st.sampled_from(["m-series-128g", "gb10-122g", "strix-halo-128g", "cuda", "cpu"]),
    st.booleans(),
)
def test_every_set_stays_inside_the_budget_with_a_useful_context(
    plan_models, tenths, profile, pinned
):
    gib = min(tenths / 10, 7) if profile == "cpu" else tenths / 10
    plan = plan_models(gib, {"models.small.pinned": pinned}, profile, advice=False)
    document = json.loads(json.dumps(explain(plan)))
    sharing = document["sharing"]
    models = document["models"]
    server = sum(line["bytes"] for line in sharing["ledger"])
    assert (server > 0, server + sharing["room_bytes"]) == (profile != "cuda", plan.budget.bytes)
    for group in sharing["together"]:
        assert sum(models[name]["share_bytes"] for name in group) <= sharing["room_bytes"]
        assert "small" in group or not pinned
    if sharing["fits"]:
        assert set().union(*sharing["together"]) == set(models)
        for model in models.values():
            assert sum(line["bytes"] for line in model["ledger"]) <= model["share_bytes"]
        for group in sharing["together"]:
            if group[1:] and not pinned and profile != "cpu":  # a CPU may spend it on float32
                assert min(contexts(plan)[name] for name in group) >= USEFUL_CONTEXT
        if server:
            intake = sharing["ledger"][1]["bytes"] - 4 * plan.settings.server.max_body
            assert intake >= 400 * max(contexts(plan).values())


def test_a_model_that_barely_fits_does_not_shorten_the_others(plan_models):
    small = explain(plan_models(16))["models"]["small"]["name"]
    tight = contexts(plan_models(4, {"models.small.pinned": True, "models.other.name": small}))
    assert tight["large"] < USEFUL_CONTEXT < tight["other"] / 4


def test_a_promised_context_makes_models_take_turns(plan_models):
    assert len(plan_models(10).multi_model.together) == 1
    plan = plan_models(10, {"models.large.kv.max_context": 100_000})
    assert (contexts(plan)["large"], len(plan.multi_model.together) > 1) == (100_000, True)
    plan.check_fits()


def entries(plan):
    return {entry.name: entry for entry in plan.multi_model.members}


def test_a_share_stops_at_a_full_batch_and_the_rest_goes_to_the_others(plan_models):
    limited = {"models.small.kv.max_context": 4096, "models.small.batch.parallel": 2}
    tight, ample = (entries(plan_models(gib, limited)) for gib in (30, 100))
    small = ample["small"].plan
    assert tight["small"].plan.budget.bytes == small.budget.bytes < 2.5 * GIB
    assert small.fit.spare_bytes(4096, 2048, requests=2) > small.settings.allocator.cache_limit
    assert small.settings.batch.prefill_step == 2048
    assert tight["large"].plan.budget.bytes > 13 * GIB


def test_max_memory_bounds_the_share_and_the_loan(plan_models):
    plan = plan_models(30, {"models.large.max_memory": "4GiB", "models.small.pinned": True})
    large, other, small = plan.multi_model.members
    assert (large.plan.budget.bytes, large.max_loan_bytes) == (4 * GIB, 0)
    held_bytes = other.plan.budget.bytes + small.plan.budget.bytes
    assert other.max_loan_bytes == plan.multi_model.shareable_bytes - held_bytes
    with pytest.raises(DoesNotFit, match=r"models\.large\.max_memory = 1\.00 GiB") as raised:
        plan_models(30, {"models.large.max_memory": "1GiB"}).check_fits()
    enough = re.search(r'"(\d+MiB)"', str(raised.value))[1]
    plan_models(30, {"models.large.max_memory": enough}).check_fits()


def test_a_prompt_cache_that_is_off_or_limited_borrows_nothing(plan_models):
    caches = {"models.large.prompt_cache.enabled": False, "models.other.prompt_cache.limit": "1GiB"}
    loans = [entry.max_loan_bytes > 0 for entry in plan_models(30, caches).multi_model.members]
    assert loans == [False, False, True]


def test_what_the_profile_requires_steers_the_shares(plan_models, tmp_path):
    pinned = {f"models.{name}.pinned": True for name in ("large", "other", "small")}
    assert not plan_models(14, pinned).fit.holds(50_000, 2)
    (profile := tmp_path / "team.toml").write_text(
        'extends = "m-series-128g"\nrequires = { context = 50000, concurrency = 2 }\n'
    )
    steered = plan_models(14, pinned, profile)
    steered.check_fits()
    assert steered.fit.holds(50_000, 2)
    assert min(contexts(steered).values()) >= USEFUL_CONTEXT


def test_each_model_has_its_own_settings_and_the_document_describes_the_default(plan_models):
    plan = plan_models(16, {"models.small.default": True, "models.small.kv.bits": 8})
    document = explain(plan)
    bits = {
        name: entry["settings"]["kv.bits"]["value"] for name, entry in document["models"].items()
    }
    assert bits == {"large": None, "other": None, "small": 8}
    assert document["model"].items() <= document["models"]["small"].items()
    assert document["budget"]["bytes"] == 16 * GIB
    for entry in plan.multi_model.members:
        assert entry.plan.settings.memory.wired_limit == entry.plan.budget.bytes < 16 * GIB


def test_a_question_about_the_context_changes_no_share(plan_models):
    plain = plan_models(6)
    asked = plan_models(6, context=100_000)
    assert contexts(plain) == contexts(asked)
    with pytest.raises(DoesNotFit, match=r"100,000 tokens.*this model's share"):
        asked.check_fits()


def test_pinned_models_must_fit_beside_each_other_one_and_the_advice_works(plan_models):
    pinned = {"models.large.pinned": True}
    plan = plan_models(5, pinned)
    fits = {name: entry["fits"] for name, entry in explain(plan)["models"].items()}
    assert fits == {"large": True, "other": False, "small": True}
    with pytest.raises(
        DoesNotFit, match=r"large \(pinned\) and other do not fit together"
    ) as raised:
        plan.check_fits()
    assert "pinned = false in [models.large]" in str(raised.value)
    flag = DECLARATIONS["memory.budget_gib"].flag
    enough = float(re.search(rf"{flag} (\S+)", str(raised.value))[1])
    plan_models(enough, pinned).check_fits()
    assert plan_models(enough - 0.01, pinned).multi_model.shortfall


@pytest.mark.parametrize(
    ("fixed", "expected"),
    [
        ({"prompt_cache.limit": "900GiB"}, "--prompt-cache-bytes auto"),
        ({"models.small.prompt_cache.limit": "900GiB"}, '"auto" in [models.small]'),
        ({"allocator.cache_limit": "900GiB"}, "auto"),
        ({"kv.max_context": 100_000}, "--kv-bits 4"),
        ({"prompt_cache.limit": "900GiB", "kv.max_context": 100_000}, "auto --max-context auto"),
    ],
)
def test_what_was_fixed_too_large_is_advised_on_and_all_advice_fits(plan_models, fixed, expected):
    ways = plan_models(5.5, fixed).multi_model.shortfall.partition("would fit:\n")[2]
    assert expected in ways
    keys = {declaration.flag: key for key, declaration in DECLARATIONS.items()}
    for way in ways.splitlines():
        if edit := re.fullmatch(r' *(\S+) = "(.*)" in \[(.*)]', way):
            change = {f"{edit[3]}.{edit[1]}": edit[2]}
        else:
            change = {keys[flag]: value for flag, value in re.findall(r"(--\S+) (\S+)", way)}
        plan_models(None if "memory.utilization" in change else 5.5, fixed | change).check_fits()


@pytest.mark.parametrize("names", [["large"], ["large", "other", "small"]])
def test_pinned_models_that_are_too_large_alone(plan_models, names):
    with pytest.raises(DoesNotFit, match=r"large \(pinned\)"):
        plan_models(2, {f"models.{name}.pinned": True for name in names}).check_fits()


def test_a_fault_is_cited_by_its_key_in_the_table(plan_models):
    with pytest.raises(SettingsError, match=r"models\.small\.kv\.max_context: 999999 is more"):
        plan_models(16, {"models.small.kv.max_context": 999_999})


@pytest.mark.parametrize("key", ["name", "model.draft", "model.adapter"])
def test_only_a_server_leaves_out_a_model_whose_files_are_gone(plan_models, tmp_path, key):
    gone = {f"models.other.{key}": str(tmp_path / "gone")}
    with pytest.raises(LaunchError, match="/gone"):
        plan_models(6, gone)
    kept = plan_models(6, gone, hardware=MACHINE, profile="cpu", leave_out_broken=True).multi_model
    assert [entry.name for entry in kept.members] == ["large", "small"]
    assert [(entry.name, "gone" in entry.fault) for entry in kept.left_out] == [("other", True)]


def test_a_server_does_not_start_with_a_wrong_setting_or_with_no_model(plan_models, tmp_path):
    gone = {f"models.{name}.name": str(tmp_path) for name in ("large", "other", "small")}
    long = {"models.large.kv.max_context": 999_999}
    for wrong, cause in ((gone, "is not a folder"), (long, r"models\.large\.kv\.max_context")):
        with pytest.raises(LaunchError, match=cause):
            plan_models(6, wrong, hardware=MACHINE, profile="cpu", leave_out_broken=True)


def test_unequal_limits_on_one_folder_are_pointed_out(plan_models, tmp_path):
    def warnings(more):
        return [warning for warning in plan_models(16, more).warnings if "prompt caches" in warning]

    sizes = {"large": "50GiB", "small": "1GiB"}
    limits = {f"models.{name}.prompt_cache.disk": size for name, size in sizes.items()}
    (warning,) = warnings(limits)
    assert warning.startswith("large and small ") and "1.00 GiB" in warning
    assert not warnings(limits | {"models.small.prompt_cache.dir": str(tmp_path)})
    assert not warnings({"prompt_cache.disk": "1GiB"})


def test_a_warning_that_one_model_cannot_be_served_keeps_its_type(plan_models, tmp_path):
    write_config(tmp_path, model_type="unheard_of")
    plan = plan_models(16, {"models.other.name": str(tmp_path), "memory.host_reserve": 8})
    (warning,) = [warning for warning in plan.warnings if isinstance(warning, ModelWarning)]
    assert warning.startswith("other: ") and len(plan.warnings) > 1


def test_the_most_specific_alias_wins_and_agents_get_the_default_model(plan_models):
    aliases = {"models.large.aliases": "claude-*,big", "models.small.aliases": "claude-haiku-*"}
    members = plan_models(16, aliases | {"models.other.default": True}).multi_model.members
    expected = {
        "claude-opus-9": "large",
        "claude-haiku-9": "small",
        "big": "large",
        "local": "other",
        members[2].plan.settings.model.name: "small",
    }
    assert {alias: match_alias(alias, members).name for alias in expected} == expected
    assert match_alias("Big", members) is None
    with pytest.raises(SettingsError, match=r"'big' is in models\.large\.aliases as well"):
        plan_models(16, aliases | {"models.other.aliases": "big"})


def test_an_embedder_gets_a_small_share_and_no_agents_requests(plan_models, tmp_path):
    write_embedder(tmp_path)
    plan = plan_models(30, {"models.embed.name": str(tmp_path), "models.embed.default": True})
    members = plan.multi_model.members
    chosen = [match_alias("local", members, task).name for task in ("generate", "embed")]
    assert (chosen, default_for(members, "generate").name) == (["large", "embed"], "large")
    models = explain(plan)["models"]
    assert ("claude-*" in models["large"]["aliases"], models["embed"]["aliases"]) == (True, [])
    assert (models["embed"]["share_bytes"] < GIB, models["embed"]["max_loan_bytes"]) == (
        True,
        0,
    )


def test_an_embedder_keeps_a_full_step_beside_models_that_want_more_context(plan_models, tmp_path):
    write_embedder(tmp_path)
    plan = plan_models(11, {"models.embed.name": str(tmp_path), "models.embed.pinned": True})
    assert contexts(plan)["large"] < 2**17
    assert entries(plan)["embed"].plan.settings.batch.prefill_step == 2048


def test_a_generator_does_not_ignore_the_other_models(plan_models):
    with pytest.raises(SettingsError, match="`only`, with one of large, other, small"):
        Generator(plan_models(16))


@given(st.lists(st.integers(1, 100), min_size=1, max_size=6), st.integers(100, 400))
def test_growing_keeps_every_set_and_leaves_nothing_that_a_model_could_take(sizes, room):
    floors = {str(number): size for number, size in enumerate(sizes)}
    groups = shares.fitting_groups(floors, (), room)
    grown = shares.grow(floors, groups, room, dict.fromkeys(floors, room))
    assert shares.fitting_groups(grown, (), room) == groups
    for name, floor in floors.items():
        assert grown[name] >= floor
        assert min(
            shares.spare_bytes(grown, group, room) for group in groups if name in group
        ) < len(sizes)


def test_only_a_server_with_a_model_that_generates_has_a_grammar_checker(tiny, tmp_path):
    write_embedder(tmp_path)

    def has_checker(second):
        flags = {"models.first.name": str(tmp_path), "models.second.name": str(second)}
        return any(
            line.name == "grammar checker" for line in plan_for(None, flags).multi_model.ledger
        )

    assert has_checker(tiny()) and not has_checker(tmp_path)
