"""When a rank restarts its engine, and when it gives up."""

import asyncio
from types import SimpleNamespace

import pytest

from launcher.errors import LaunchError, Problem, RankLost, SettingsError
from server.models import engine_client

LOST = RankLost("Rank 1 has ended.")
DIED = LaunchError("It died.")
DIFFERS = SettingsError(Problem("", "cluster", "rank 0 differs."))


@pytest.mark.parametrize(
    "engines",  # whether each became ready, and how it ended; only the last ends the rank
    [
        [(False, LOST), (False, DIED)],
        [(True, LOST), (False, DIED), *[(False, LOST)] * 9, (False, DIFFERS)],
        [(True, DIED), (False, DIFFERS)],
    ],
)
def test_a_rank_that_has_served_outlives_a_failed_load_but_not_a_difference(engines, monkeypatch):
    monkeypatch.setattr(engine_client, "BACK_OFF_SECONDS", (0, 0))
    remaining = list(engines)

    class Scripted(engine_client.EngineClient):
        async def _run_engine(self, start):
            self._loaded, error = remaining.pop(0)
            return error

    with pytest.raises(LaunchError) as ending:
        asyncio.run(Scripted(15).run(SimpleNamespace(label="")))
    assert ending.value is engines[-1][1] and not remaining


def test_a_healthy_run_resets_the_count_though_a_lost_rank_ends_it(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(engine_client, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(engine_client, "BACK_OFF_SECONDS", (0, 0))
    remaining = [LOST, DIED] * 4 + [DIFFERS]

    class Scripted(engine_client.EngineClient):
        async def _run_engine(self, start):
            self._loaded = remaining[0] is LOST
            clock.seconds += engine_client.HEALTHY_SECONDS * self._loaded
            return remaining.pop(0)

    with pytest.raises(SettingsError):
        asyncio.run(Scripted(15).run(SimpleNamespace(label="")))
