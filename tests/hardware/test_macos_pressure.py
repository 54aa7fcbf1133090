"""Serving at each of macOS's pressure levels, on scripted readings."""

from itertools import count

import pytest

from launcher.engine.protocol.request import Request
from launcher.hardware.detect import detect
from launcher.hardware.gauge import make_gauge
from tests.support import machines
from tests.support.plans import plan_for, run, start, tokens_of

NORMAL = 1
WARNING = 2
CRITICAL = 4
# Less is free than memory.host_reserve, so at "warning" the ceiling is negative.
CROWDED = {"free": 0.01, "files": 0.03, "anonymous": 0.7, "purgeable": 0.01}
PROMPTS = [[5 + number] * 300 for number in range(3)]


@pytest.fixture
def on_a_mac(tiny, tmp_path):
    """Return an engine that reads a scripted Mac, and a function that sets the Mac's level."""

    def build(family="dense", pages=CROWDED):
        sysctls = machines.mac_sysctls(16, **pages)
        host = machines.mac(tmp_path, "Apple M1 Pro", 16, 12713115648, sysctls)
        gauge = make_gauge(detect(host), host)
        engine, _ = start(plan_for(tiny(family), {"model.lookup_tokens": 0}), lambda: gauge([]))
        engine.clock = count(10**9).__next__  # a second passes at each call

        def set_level(level):
            sysctls["kern.memorystatus_vm_pressure_level"] = level
            engine.step()

        return engine, set_level

    return build


def serve(engine):
    """Return each prompt's completion, and the most requests that ran at once."""
    for number, prompt in enumerate(PROMPTS):
        engine.add(Request(number, prompt, 6))
    completions = [[] for _ in PROMPTS]
    max_running = 0
    for _ in range(200):
        for output in engine.step():
            assert output.failure is None
            completions[output.request_id].append(output.token.id)
        max_running = max(max_running, engine.stats().running)
    return completions, max_running


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_at_warning_the_caches_go_and_requests_run_one_at_a_time(on_a_mac, family):
    engine, set_level = on_a_mac(family)
    completions, max_running = serve(engine)
    assert max_running == 3 and engine.stats().prompt_cache_bytes
    set_level(WARNING)
    assert engine.stats().accepting and not engine.stats().prompt_cache_bytes
    assert serve(engine) == (completions, 1)
    set_level(NORMAL)
    assert serve(engine) == (completions, 3)


def test_a_warning_with_memory_to_spare_slows_nothing(on_a_mac):
    engine, set_level = on_a_mac(pages={"files": 0.6, "anonymous": 0.2})
    set_level(WARNING)
    assert serve(engine)[1] == 3
    assert engine.stats().prompt_cache_bytes


def test_only_critical_holds_every_request(on_a_mac):
    engine, set_level = on_a_mac()
    set_level(CRITICAL)
    engine.add(Request(0, [3, 4], 2))
    assert engine.step() == []
    assert engine.stats().held == {0} and not engine.stats().accepting
    set_level(WARNING)
    while engine.busy:
        engine.step()
    assert not engine.stats().held
    assert len(tokens_of(run(engine, [Request(1, [3, 4], 2)])[1])) == 2
