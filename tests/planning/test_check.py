"""What `launch check` finds in a profile, and what `launch fit` says of a cluster."""

import os
import tomllib

import pytest
import tomli_w

from launcher.planner import Planner
from launcher.reports import check
from launcher.reports.fit import fit_report
from launcher.reports.profile_wording import as_profile_keys
from launcher.settings.profiles import load_profile
from tests.support.cluster import write_cluster
from tests.support.models import write_config
from tests.support.plans import MACHINE, plan_for, size_here

WIDE_KV = {"head_dim": 128, "num_attention_heads": 64, "num_key_value_heads": 64}


@pytest.fixture
def findings(monkeypatch):
    monkeypatch.setattr(check, "device_facts", lambda environ: {})
    monkeypatch.setattr(check, "model_sizer", lambda environ: size_here)
    return lambda path, strict=False: check.check_profiles([str(path)], {}, strict)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("# paralel = 1\n[kv]\nbits = 8\n\n[Batch] # a note\nmax-prefill = 2\nparalel = 2", 8),
        ("\nbatch.parallel = 0", 3),
        ("\nbatch = { max_queue = 1, parallel = 0 }", 3),
        ('[models."a.b"]\nname = "x"\nkv.bits = 3', 4),
        ("[hardware]\n\nmemory = true", 4),
        ("[hardware]\nbandwidth = -3", 3),
        ('[hardware]\n\nbandwidth = "M4 Max"', 4),
        ("\n\n[batch\n", 4),
        ("[memory]\nhost_reserve = 8", 3),
    ],
)
def test_a_finding_has_its_line(tmp_path, findings, text, line):
    path = tmp_path / "mine.toml"
    path.write_text(f'extends = "cpu"\n{text}', "utf-8-sig", newline="\r\n")
    assert [finding.line for finding in findings(path)] == [line]


def test_a_pipe_is_refused_and_not_opened(tmp_path, findings):
    os.mkfifo(tmp_path / "pipe.toml")
    (finding,) = findings(tmp_path / "pipe.toml")
    assert (finding.severity, finding.line) == ("error", 1)


def test_a_fault_in_a_parent_has_the_parents_line(tmp_path, findings):
    (tmp_path / "base.toml").write_text('extends = "cpu"\n\nkv.bits = 3')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"')
    (finding,) = findings(tmp_path / "mine.toml")
    assert (finding.file, finding.line) == (str(tmp_path / "base.toml"), 3)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_each_suggestion_makes_the_profile_pass(tmp_path, findings, concurrency):
    write_config(tmp_path, **WIDE_KV)
    path = tmp_path / "mine.toml"
    profile = {"extends": "cuda", "model": {"name": "./"}, "memory": {"budget_gib": 1.25}}
    profile["requires"] = {"context": 4000, "concurrency": concurrency}
    path.write_text(tomli_w.dumps(profile))
    (finding,) = findings(path)
    suggestions = finding.message.split("\n  ")[1:]
    assert len(suggestions) >= 3 and "--" not in finding.message.replace(str(tmp_path), "")
    for suggestion in suggestions:
        lines, _, replaced = suggestion.partition(", in place of ")
        changed = profile | ({"memory": {}} if replaced else {})
        for table, values in tomllib.loads(lines.replace(" and ", "\n")).items():
            changed[table] = changed.get(table, {}) | values
        path.write_text(tomli_w.dumps(changed))
        assert findings(path) == []


def test_flags_become_keys_and_other_text_stays():
    message = "/hub/models--a--kv-bits: Use --dtype float32, or add --no-batch. See --help."
    assert as_profile_keys(message, {}) == (
        '/hub/models--a--kv-bits: Use model.dtype = "float32", or add batch.enabled = false. '
        "See --help."
    )


def fit_cell(model, profile):
    planner = Planner(MACHINE, load_profile("cpu"), (), {}, size_here)
    return fit_report(planner, [str(model)], [], [str(profile)])["models"][0]["machines"][0]


def test_a_model_that_only_another_rank_cannot_serve(tmp_path, findings):
    write_config(tmp_path, "moe")
    nodes = [{"profile": "gb10"}, {"profile": "cpu"}]
    path = write_cluster(tmp_path, tmp_path, nodes, "gb10")
    settings = '[fast]\ncpu_kernels = false\n[model]\ndtype = "bfloat16"'
    path.write_text(path.read_text().replace("[model]", settings))
    (failure,) = [finding for finding in findings(path, strict=True) if finding.status]
    assert failure.message.startswith("Rank 1: Unquantized experts")
    assert "Rank 1: Unquantized experts" in fit_cell(tmp_path, path)["problem"]


def test_fit_gives_the_context_of_the_whole_cluster(tmp_path):
    write_config(tmp_path, **WIDE_KV, num_hidden_layers=2, max_position_embeddings=10**6)
    path = write_cluster(tmp_path, tmp_path, [8, 2])
    plan = plan_for(profile=path, hardware=None)
    assert plan.cluster.limiting == 1
    assert fit_cell(tmp_path, path)["max_context"] == plan.cluster.max_context < 10**6
