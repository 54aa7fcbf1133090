"""`launch soak`: varied traffic for a long time, while another process takes and returns memory."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import pairwise
from random import Random

from prometheus_client.parser import text_string_to_metric_families

from launcher.errors import LaunchError
from launcher.hardware.gauge import Reading
from launcher.ipc.child import Child, ChildEnded
from launcher.planning.plan import Plan
from launcher.settings.sizes import MIB, format_size
from launcher.tuning.bench import Progress
from launcher.tuning.client import Client
from launcher.tuning.results import Result, Round, Run, Sample
from launcher.tuning.servers import Target, own_server
from launcher.tuning.workloads import BenchRequest, Workload

STEPS = 7
MIN_FLOOR_BYTES = 512 * MIB
GROWTH_BYTES = 32 * MIB  # a smaller rise over the last steps is the allocator settling

_GRAPHS_FILLING = (
    "MLX's cache of CUDA graphs may still be filling: soak for longer, or lower "
    "--cuda-graph-cache-size."
)
_OPTIONS: tuple[dict[str, float], ...] = (
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 40, "frequency_penalty": 0.3},
    {"logprobs": 2},
)


@dataclass(frozen=True)
class PressureStep:
    pressure_bytes: int
    min_available_bytes: int | None
    peak_rss_bytes: int
    peak_device_bytes: int | None
    peak_footprint_bytes: int
    overshoot_bytes: int
    available_bytes: int | None  # these five are read at rest, after the step's requests ended
    mlx_active_bytes: int
    mlx_cached_bytes: int
    mlx_peak_bytes: int
    resting_bytes: int  # host and device memory, less the two caches
    outcomes: dict[str, int]


def pressure_steps(low: int, high: int) -> list[int]:
    """None, up to the most, down again, none."""
    middle = (low + high) // 2
    return [0, low, middle, high, middle, low, 0]


def step_seconds(total: float, spent: float, index: int) -> float:
    """A step waits for its last requests. The next one makes up for that, by at most half."""
    return max(total * (index + 1) / STEPS - spent, total / STEPS / 2)


def soak(
    plan: Plan,
    shape: Workload,
    seconds: float,
    pressure: tuple[int, int] | None,
    progress: Progress,
) -> Result:
    result, steps, began = Result("soak", plan), [], time.monotonic()
    requests, starved = result.details.setdefault("requests", []), 0
    with own_server(plan) as target, _memory_hog(plan, pressure is not None) as squeeze:
        assert target.monitor
        ready = time.monotonic()
        for index, taken in enumerate(pressure_steps(*pressure) if pressure else [0] * STEPS):
            squeeze(taken)
            started = time.perf_counter()
            window = step_seconds(seconds, time.monotonic() - ready, index)
            try:
                samples = _traffic(target.client, shape, plan.fit.context_limit, window, index)
            except KeyboardInterrupt:
                progress("Interrupted; showing the steps that were finished")
                break
            elapsed = time.perf_counter() - started
            steps.append(step := _step(plan, target, taken, samples))
            starved += count_starved(plan, step, samples)
            peak = step.peak_footprint_bytes
            worst = Reading(peak, step.min_available_bytes, step.peak_rss_bytes)
            result.runs.append(
                Run(f"step {index + 1}", shape, rounds=[Round.of(samples, elapsed, worst)])
            )
            requests += [
                {"step": index + 1, "outcome": s.outcome, "tokens": s.tokens, "detail": s.detail}
                for s in samples
            ]
            progress(f"Step {index + 1}/{STEPS}: {step.outcomes}, peak {format_size(peak)}")
        restarts = _metrics(target.client).get("launch_engine_restarts_total", 0)
        result.memory = target.monitor.series(target.label, began)
    found = faults(steps, restarts, starved, graphs=bool(plan.settings.cuda.graphs))
    result.details |= {"steps": list(map(asdict, steps)), "faults": found}
    return result


def count_starved(plan: Plan, step: PressureStep, samples: Sequence[Sample]) -> int:
    """Requests refused for want of memory, although the machine had the whole budget to give."""
    offered = (step.min_available_bytes or 0) - plan.settings.memory.host_reserve
    if offered + step.peak_footprint_bytes < plan.budget.bytes or offered < MIN_FLOOR_BYTES:
        return 0
    return sum("memory_pressure" in each.detail for each in samples if each.outcome == "refused")


def faults(
    steps: Sequence[PressureStep], restarts: int = 0, starved: int = 0, graphs: bool = False
) -> list[str]:
    found = []
    if over := max((step.overshoot_bytes for step in steps), default=0):
        found.append(f"The footprint passed the budget by {format_size(over)}.")
    if lost := sum(step.outcomes.get("lost", 0) for step in steps):
        found.append(f"{lost} requests were lost.")
    if starved:
        found.append(f"{starved} requests were refused memory that the machine had.")
    if restarts:
        found.append(f"The engine was restarted {restarts} times.")
    rises = [b.resting_bytes - a.resting_bytes for a, b in pairwise(steps)][-4:]
    if len(rises) == 4 and min(rises) > GROWTH_BYTES // 16 and sum(rises) > GROWTH_BYTES:
        growth = f"Memory keeps growing: by {format_size(sum(rises))} over the last four steps."
        found.append(f"{growth} {_GRAPHS_FILLING}" if graphs else growth)
    return found


def _traffic(
    client: Client, shape: Workload, context: int, seconds: float, step: int
) -> list[Sample]:
    """`shape` gives the number of clients and the longest prompt and answer."""
    end = time.monotonic() + seconds
    client.body(BenchRequest(1, 1), "")

    def one_client(number: int) -> list[Sample]:
        random, samples = Random(f"{step} {number}"), []
        while time.monotonic() < end:
            prompt = round(min(shape.prompt_tokens, context * 0.6) ** random.random())
            answer = round(min(shape.max_tokens, context * 0.3) ** random.uniform(0.3, 1))
            ask = BenchRequest(prompt, answer, prompt // 2 if random.random() < 0.3 else 0)
            body = client.body(ask, str(random.random())) | random.choice(_OPTIONS)
            leave_after = random.randrange(answer) if random.random() < 0.15 else None
            samples.append(client.complete(body, leave_after=leave_after))
            if samples[-1].outcome in ("refused", "lost"):
                time.sleep(0.5)
        return samples

    pool = ThreadPoolExecutor(shape.clients)
    try:
        return [sample for part in pool.map(one_client, range(shape.clients)) for sample in part]
    finally:
        end = 0
        pool.shutdown(wait=False)


def _step(plan: Plan, target: Target, taken: int, samples: list[Sample]) -> PressureStep:
    assert target.monitor
    time.sleep(0.6)  # lets the engine free the last requests and report
    metrics, rest, worst = _metrics(target.client), target.monitor.read(), target.monitor.take()
    active, cached, peak, prompts, own = (
        metrics.get(f"launch_{name}_bytes", 0)
        for name in ("mlx_active", "mlx_cached", "mlx_peak", "prompt_cache", "footprint")
    )
    footprint = worst.footprint_bytes or own
    everything = (rest.footprint_bytes or own) + (0 if plan.hardware.shared else rest.rss_bytes)
    return PressureStep(
        pressure_bytes=taken,
        min_available_bytes=worst.available_bytes,
        peak_rss_bytes=worst.rss_bytes,
        peak_device_bytes=worst.device_bytes,
        peak_footprint_bytes=footprint,
        overshoot_bytes=max(footprint - plan.budget.bytes, 0),
        available_bytes=rest.available_bytes,
        mlx_active_bytes=active,
        mlx_cached_bytes=cached,
        mlx_peak_bytes=peak,
        resting_bytes=everything - cached - min(prompts, max(active - plan.fit.weights_bytes, 0)),
        outcomes=dict(Counter(sample.outcome for sample in samples)),
    )


def _metrics(client: Client) -> dict[str, int]:
    status, text = client.get("/metrics")
    families = text_string_to_metric_families(text if status == 200 else "")
    return {sample.name: int(sample.value) for family in families for sample in family.samples}


@contextmanager
def _memory_hog(plan: Plan, wanted: bool) -> Iterator[Callable[[int], None]]:
    """The floor lies below the host reserve, so that the engine has to act."""
    if not wanted:
        yield lambda _: None
        return
    floor = max(plan.settings.memory.host_reserve // 2, MIN_FLOOR_BYTES)
    with Child("launcher.engine.entrypoints.memory_hog", plan.engine_environ) as child:

        def tell(message: object) -> None:
            try:
                child.send(message)
            except ChildEnded as error:
                raise LaunchError(f"The pressure helper ended: {error}") from None

        tell((plan.hardware, floor))
        yield tell
