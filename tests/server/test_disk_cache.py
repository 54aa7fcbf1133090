"""The prompt cache on disk, as the users of a server meet it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.settings.sizes import GIB
from launcher.tuning.monitor import Monitor
from tests.support.commands import serving
from tests.support.plans import MACHINE

pytestmark = pytest.mark.e2e


CHAT = [{"role": "system", "content": "Be brief. " * 60}, {"role": "user", "content": "Hello"}]
WIDE = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


def test_a_chat_goes_on_after_a_restart(tiny, tmp_path):
    options = ("--prompt-cache-disk", "64MiB", "--prompt-cache-dir", tmp_path)
    answers = []
    for _ in range(2):
        with serving(tiny("hybrid"), *options) as server:
            answers.append(server.post("/v1/chat/completions", messages=CHAT, max_tokens=9).json())
            server.process.terminate()
            assert server.process.wait(60) == 0
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached[0] == 0 and cached[1] > 600
    assert answers[0]["choices"] == answers[1]["choices"]


@pytest.mark.linux
def test_writes_and_restores_stay_inside_the_budget(tiny, tmp_path):
    options = ("--prompt-cache-disk", "1GiB", "--prompt-cache-dir", tmp_path, "--parallel", 16)
    with (
        serving(tiny(**WIDE), "--gpu-memory-utilization-gb", 0.5, *options) as server,
        Monitor(MACHINE, server.process.pid) as monitor,
        ThreadPoolExecutor(16) as clients,
    ):

        def ask(number):
            usage = server.post(prompt=[number] * 70, max_tokens=2).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert list(clients.map(ask, range(24))) == [0] * 24  # 16 MiB each
        assert list(clients.map(ask, range(24))) == [64] * 24
        assert server.metric("disk_restores_total") > 0  # so memory could not hold them all
        assert 0 < monitor.take().footprint_bytes <= 0.5 * GIB
