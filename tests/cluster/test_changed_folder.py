"""A rank whose model folder changed after the plan was made."""

import shutil

import pytest

from launcher.engine.distributed import rank
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.messages import Start
from launcher.errors import FolderChanged
from tests.support.plans import plan_for


def test_a_rank_whose_folder_changed_says_so_before_the_rendezvous(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    plan = plan_for(folder)
    shutil.copy(tiny(hidden_size=128) / "config.json", folder)
    monkeypatch.setattr(
        rank, "config_fingerprint", lambda *_: pytest.fail("It went on to the rendezvous.")
    )
    start = Start(EngineConfig.from_plan(plan), [folder], None)
    with (
        pytest.raises(FolderChanged, match=r"config\.json"),
        rank.Rank(start, None, print, print).running(),
    ):
        pass
