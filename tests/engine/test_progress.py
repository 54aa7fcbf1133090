"""What the engine reports of each request, by simulation. A step takes one second."""

from launcher.engine.protocol.request import Request
from launcher.engine.protocol.stats import Progress
from launcher.engine.scheduling.progress import progress_of, state_bytes
from launcher.settings.sizes import KIB, MIB
from tests.support.simulation import Simulation


def after(simulation, steps, *requests):
    """Add `requests`, run `steps` steps, and return each request's progress."""
    simulation.add(*requests)
    for _ in range(steps):
        simulation.step()
    return progress_of(simulation.queue, simulation.now + 1)


def reasons(progress):
    return {number: status.waits_for for number, status in progress.items() if status.waits_for}


def test_a_request_prefills_and_then_decodes():
    simulation = Simulation(64)
    assert after(simulation, 2, Request(0, [1] * 1000, 50)) == {
        0: Progress("reading", None, 0, 512, 0, 256)
    }
    assert after(simulation, 12) == {0: Progress("answering", None, 0, 1000, 11, 1)}
    later = after(simulation, 1, Request(1, [1] * 900 + [2] * 900, 5))[1]
    assert later == Progress("reading", None, 896, 1024, 0, 128)


def test_each_reason_for_waiting(tmp_path):
    long_requests = [Request(number, [number] * 1500, 300) for number in range(3)]
    assert reasons(after(Simulation(64, batch__parallel=1), 1, *long_requests)) == {1: "row"}
    assert reasons(after(Simulation(10), 1, *long_requests)) == {1: "memory"}
    assert reasons(after(Simulation(64), 1, long_requests[0], Request(1, [0] * 900))) == {
        1: "prefix"
    }
    pressed = Simulation(64)
    pressed.set_ceiling(MIB)
    assert reasons(after(pressed, 1, long_requests[0])) == {0: "other_programs"}
    written = Simulation(64).use_disk(tmp_path)
    written.add(long_requests[0])
    written.drain()
    assert reasons(after(Simulation(64).use_disk(tmp_path), 1, long_requests[0])) == {0: "disk"}


def test_a_preempted_request_keeps_its_completion_so_far():
    simulation = Simulation(5)
    progress = after(simulation, 600, Request(0, [1], 900), Request(1, [2], 900))
    assert progress[0].state == "answering"
    assert progress[1] == Progress("paused", "memory", answer_tokens=512)


def test_shared_pages_count_once():
    simulation = Simulation(64, "hybrid")
    after(simulation, 9, *(Request(number, [9] * 600 + [number], 50) for number in range(3)))
    bytes_by_kind = state_bytes(simulation.queue.running, simulation.model_spec)
    assert bytes_by_kind == {"full": (2 + 3) * MIB, "recurrent": 3 * 2 * 99 * KIB}
