"""Admission while other programs take memory on a rank above 0."""

import pytest

from launcher.settings.sizes import GIB
from tests.engine.test_parity import SMALL_STEPS, ask, assert_same, prompt
from tests.support.cluster import engines, write_cluster

pytestmark = pytest.mark.e2e


def wait_until_accepting(driver, accepting):
    while not (stats := driver.child.receive(60).stats) or stats.accepting != accepting:
        pass


def test_each_node_keeps_its_own_host_reserve(tiny, tmp_path):
    (tmp_path / "busy.toml").write_text('extends = "cpu"\nmemory.host_reserve = "3GiB"')
    profile = write_cluster(tmp_path, tiny(), [1, {"profile": "busy.toml", "budget_gib": 1}])
    (tmp_path / "available-0").write_text(str(2 * GIB))
    settings = SMALL_STEPS | {"memory.max_wait": 0.5, "batch.parallel": 2}
    with engines(profile, settings, child="tests.support.pressed_worker") as driver:
        request = ask(0, prompt(9), 4)
        assert_same(tiny(), request, driver.run([request])[0])
        (tmp_path / "available-1").write_text(str(2 * GIB))
        wait_until_accepting(driver, False)
        assert driver.run([request])[0][0].failure.code == "memory_pressure"
        (tmp_path / "available-1").write_text(str(4 * GIB))
        wait_until_accepting(driver, True)
        assert_same(tiny(), request, driver.run([request])[0])
