"""`launch doctor --verify`: its report, and that it detects injected bugs."""

import getpass
import json
from pathlib import Path

import pytest

from launcher.doctor import selftest
from launcher.doctor.checks import Check
from launcher.doctor.selftest import TOLERANCES, report
from launcher.engine.backends.portable.slots import SlotStore
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.verification.models import KINDS, write_models
from launcher.engine.verification.parity import measure_parity
from launcher.errors import LaunchError
from tests.support.commands import environment, launch
from tests.support.plans import engine_for

pytestmark = pytest.mark.e2e


def test_the_whole_report():
    done = launch("doctor", "--verify", "--json", env={"LAUNCH_MODEL__NAME": "nobody/nothing"})
    checks = json.loads(done.stdout)["checks"]
    passed = [check["topic"] for check in checks if check["status"] == "ok"]
    assert passed[-len(KINDS) - 3 :] == [*KINDS, "speed", "speed", "budget"], done.stdout
    assert done.returncode == 0


def test_the_servers_are_timed_without_lookup(monkeypatch):
    def refuse(plan):
        raise LaunchError(f"lookup {plan.settings.model.lookup_tokens}")

    monkeypatch.setattr(selftest, "_check_logits", lambda *_: iter(()))
    for name in ("own_server", "mlx_lm_server"):
        monkeypatch.setattr(selftest, name, refuse)
    assert selftest.verify(environment(), print)[0] == Check("speed", "error", "lookup 0")


def forget_restores(monkeypatch):
    """Inject a bug: restoring a recurrent state allocates a blank one instead."""
    monkeypatch.setattr(SlotStore, "restore", lambda self, block, saved: self.allocate([block]))


def share_positions(monkeypatch):
    """Inject a bug: every sequence of a packed batch gets position offset 0."""
    offset = ForwardBatch.offset.func
    monkeypatch.setattr(
        ForwardBatch, "offset", property(lambda self: offset(self) * (not self.packed))
    )


@pytest.mark.parametrize(
    ("kind", "fault", "failing"),
    [
        ("gated delta", forget_restores, "reused against cold"),
        ("Mamba-2", forget_restores, "reused against cold"),
        ("full attention", share_positions, "batched against solo"),
    ],
)
def test_a_fault_shows_even_at_a_gpus_tolerance(tmp_path, monkeypatch, kind, fault, failing):
    folder = write_models(tmp_path, "float32")[0][kind]
    engine = engine_for(folder, {"batch.prefill_step": 64})
    fault(monkeypatch)
    assert measure_parity(engine, folder)[failing] > TOLERANCES["bfloat16"]


def test_the_report_names_no_user_path_or_program(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(Path, "home", lambda: Path("/Users/Ada L"))
    checks = [
        Check("experts", "error", "Cannot load /Users/Ada L/x/y.py: ada lacks ~/z (9 tok/s, 1/8)"),
        Check("other processes", "warning", "diary (pid 7) holds 9.00 GiB"),
    ]
    assert [check.message for check in report(checks)[1:]] == [
        "Cannot load PATH: USER lacks PATH (9 tok/s, 1/8)",
        "`launch doctor` has the details.",
    ]
