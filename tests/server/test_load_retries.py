"""Which failures of a load get another try."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from launcher.errors import DoesNotFit, FolderChanged, LaunchError
from server.models import engine_client
from server.models.engine_client import EngineDied
from tests.support.commands import eventually, serving

DIED = EngineDied("The engine process ended with signal 9.")
REFUSED = LaunchError("Cannot read the weights.")


@pytest.mark.parametrize(
    "engines",  # whether each became ready, and how it ended; the last must end the supervisor
    [
        [(False, DIED), (False, DIED)],
        [(False, DIED), (False, REFUSED)],
        [(False, REFUSED)],
        [(False, DoesNotFit("Other programs hold the memory."))],
        [(True, DIED), (False, DIED), (False, DIED)],
        [(True, DIED), (False, FolderChanged("The folder has changed."))],
    ],
)
def test_tries_are_counted_however_long_each_load_takes(engines, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(engine_client, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(engine_client, "BACK_OFF_SECONDS", (0, 0))
    remaining = list(engines)

    class Scripted(engine_client.EngineClient):
        async def _run_engine(self, start):
            clock.seconds += 2 * engine_client.HEALTHY_SECONDS
            self._loaded, error = remaining.pop(0)
            return error

    with pytest.raises(LaunchError, match=str(engines[-1][1])):
        asyncio.run(Scripted(15).run(SimpleNamespace(label="")))
    assert not remaining


@pytest.mark.e2e
def test_requests_outlive_an_engine_that_dies_during_their_models_load(tiny, tmp_path):
    config = tmp_path / "models.toml"
    config.write_text("".join(f'[models.{name}]\nname = "{tiny()}"\n' for name in "ab"))
    with serving(f"--config={config}") as server, ThreadPoolExecutor() as pool:
        waiting = [pool.submit(server.post, model="b", prompt="a", max_tokens=1) for _ in range(2)]
        (engine,) = eventually(psutil.Process(server.process.pid).children)
        engine.kill()
        assert [request.result().status_code for request in waiting] == [200, 200]
        assert server.log.index("signal 9. Restarting") < server.log.index("Loaded b")
        assert server.metric("model_failures_total") == 0


@pytest.mark.e2e
def test_a_changed_folder_ends_a_restart_and_the_waiting_client_is_told(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    with serving(model) as server:
        shutil.copy(tiny(hidden_size=128) / "model.safetensors", model)
        server.engine.kill()
        eventually(lambda: "Restarting" in server.log)
        response = server.post(prompt="a", max_tokens=1)
        assert (response.status_code, "has changed" in response.text) == (500, True)
        assert (server.process.wait(30), server.log.count("Restarting")) == (1, 1)
