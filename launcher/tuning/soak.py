"""`launch soak`: send varied traffic for a long time, optionally under memory pressure.

A soak has seven steps. In each, another process holds a different amount of memory.
"""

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
from launcher.tuning.screenshots import image_tokens
from launcher.tuning.servers import Target, own_server
from launcher.tuning.workloads import BenchRequest, Workload

STEPS = 7
MIN_FLOOR_BYTES = 512 * MIB
GROWTH_BYTES = 32 * MIB  # a smaller rise over the last steps is the allocator settling

_GRAPHS_FILLING = (
    "MLX's cache of CUDA graphs may still be filling: soak for longer, or lower "
    "--cuda-graph-cache-size."
)
_SAMPLING_OPTIONS: tuple[dict[str, float], ...] = (
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 40, "frequency_penalty": 0.3},
    {"logprobs": 2},
)


@dataclass(frozen=True)
class PressureStep:
    """The memory readings and request outcomes of one step. The field names are JSON keys."""

    pressure_bytes: int
    min_available_bytes: int | None
    peak_rss_bytes: int
    peak_device_bytes: int | None
    peak_footprint_bytes: int
    overshoot_bytes: int
    available_bytes: int | None  # this and the next four are read after the step's requests end
    mlx_active_bytes: int
    mlx_cached_bytes: int
    mlx_peak_bytes: int
    resting_bytes: int  # host and device memory, less MLX's buffer cache and the prompt cache
    outcomes: dict[str, int]


def pressure_steps(low: int, high: int) -> list[int]:
    """Return the bytes to hold in each step: from zero up to `high`, and back down to zero."""
    middle = (low + high) // 2
    return [0, low, middle, high, middle, low, 0]


def step_seconds(total_seconds: float, spent_seconds: float, index: int) -> float:
    """Return how long step `index` should send requests, given the seconds already spent.

    A step overruns while it waits for its last requests. The next step is shortened to make up for
    that, by at most half.
    """
    return max(total_seconds * (index + 1) / STEPS - spent_seconds, total_seconds / STEPS / 2)


def soak(
    plan: Plan,
    workload: Workload,
    seconds: float,
    pressure: tuple[int, int] | None,
    progress: Progress,
) -> Result:
    """Run the soak test. `pressure` is the lowest and highest number of bytes to hold, if any."""
    result = Result("soak", plan)
    steps = []
    began = time.monotonic()
    requests = result.details.setdefault("requests", [])
    num_starved = 0
    # Where the model sees images, and one leaves room for text, some requests have one.
    context = plan.fit.context_limit
    with_images = bool(plan.fit.model_spec.vision) and 2 * image_tokens(plan) <= context
    result.details["images"] = with_images
    with own_server(plan) as target, _memory_hog(plan, pressure is not None) as set_pressure:
        assert target.monitor
        ready = time.monotonic()
        for index, pressure_bytes in enumerate(
            pressure_steps(*pressure) if pressure else [0] * STEPS
        ):
            set_pressure(pressure_bytes)
            started = time.perf_counter()
            traffic_seconds = step_seconds(seconds, time.monotonic() - ready, index)
            try:
                samples = _send_traffic(
                    target.client, workload, context, traffic_seconds, index, with_images
                )
            except KeyboardInterrupt:
                progress("Interrupted; showing the steps that were finished")
                break
            elapsed = time.perf_counter() - started
            step = _measure_step(plan, target, pressure_bytes, samples)
            steps.append(step)
            num_starved += count_starved(plan, step, samples)
            peak_bytes = step.peak_footprint_bytes
            worst = Reading(peak_bytes, step.min_available_bytes, step.peak_rss_bytes)
            result.runs.append(
                Run(f"step {index + 1}", workload, rounds=[Round.of(samples, elapsed, worst)])
            )
            requests += [
                {
                    "step": index + 1,
                    "outcome": sample.outcome,
                    "tokens": sample.tokens,
                    "detail": sample.detail,
                }
                for sample in samples
            ]
            counts = "".join(f"{count} {outcome}, " for outcome, count in step.outcomes.items())
            progress(f"Step {index + 1}/{STEPS}: {counts}peak {format_size(peak_bytes)}")
        restarts = _read_metrics(target.client).get("launch_engine_restarts_total", 0)
        result.memory = target.monitor.series(target.label, began)
    fault_messages = faults(steps, restarts, num_starved, graphs=bool(plan.settings.cuda.graphs))
    result.details |= {
        "steps": list(map(asdict, steps)),
        "faults": fault_messages,
        "interrupted": len(steps) < STEPS,
    }
    return result


def count_starved(plan: Plan, step: PressureStep, samples: Sequence[Sample]) -> int:
    """Count the requests refused for lack of memory, although the whole budget was available."""
    spare_bytes = (step.min_available_bytes or 0) - plan.settings.memory.host_reserve
    if spare_bytes + step.peak_footprint_bytes < plan.budget.bytes or spare_bytes < MIN_FLOOR_BYTES:
        return 0
    return sum(
        "memory_pressure" in sample.detail for sample in samples if sample.outcome == "refused"
    )


def faults(
    steps: Sequence[PressureStep], restarts: int = 0, starved: int = 0, graphs: bool = False
) -> list[str]:
    """Return a message for each reason that the soak failed, or an empty list if it passed."""
    messages = []
    if overshoot_bytes := max((step.overshoot_bytes for step in steps), default=0):
        messages.append(f"The footprint passed the budget by {format_size(overshoot_bytes)}.")
    if num_lost := sum(step.outcomes.get("lost", 0) for step in steps):
        messages.append(f"{num_lost} requests were lost.")
    outcomes = {outcome for step in steps for outcome in step.outcomes}
    if outcomes == {"refused"}:
        messages.append("Every request was refused.")
    if starved:
        messages.append(f"{starved} requests were refused memory that the machine had.")
    if restarts:
        messages.append(f"The engine was restarted {restarts} times.")
    rises = [later.resting_bytes - earlier.resting_bytes for earlier, later in pairwise(steps)][-4:]
    if len(rises) == 4 and min(rises) > GROWTH_BYTES // 16 and sum(rises) > GROWTH_BYTES:
        growth = f"Memory keeps growing: by {format_size(sum(rises))} over the last four steps."
        messages.append(f"{growth} {_GRAPHS_FILLING}" if graphs else growth)
    return messages


def _send_traffic(
    client: Client, workload: Workload, context: int, seconds: float, step: int, with_images: bool
) -> list[Sample]:
    """Send random requests for `seconds`, some with a shared prefix and some that disconnect.

    `workload` gives the number of clients, and the longest prompt and completion.
    """
    end = time.monotonic() + seconds
    client.body(BenchRequest(1, 1), "")

    def one_client(number: int) -> list[Sample]:
        random = Random(f"{step} {number}")
        samples = []
        while time.monotonic() < end:
            has_image = with_images and random.random() < 0.2
            room = context // 2 if has_image else context
            num_prompt_tokens = round(min(workload.prompt_tokens, room * 0.6) ** random.random())
            max_tokens = round(min(workload.max_tokens, room * 0.3) ** random.uniform(0.3, 1))
            request = BenchRequest(
                num_prompt_tokens,
                max_tokens,
                num_prompt_tokens // 2 if random.random() < 0.3 else 0,
                has_image,
            )
            body = client.body(request, str(random.random())) | random.choice(_SAMPLING_OPTIONS)
            if has_image and "logprobs" in body:  # a chat spells it otherwise
                body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
            leave_after = random.randrange(max_tokens) if random.random() < 0.15 else None
            samples.append(client.complete(body, leave_after=leave_after))
            if samples[-1].outcome in ("refused", "lost"):
                time.sleep(0.5)
        return samples

    pool = ThreadPoolExecutor(workload.clients)
    try:
        return [sample for part in pool.map(one_client, range(workload.clients)) for sample in part]
    finally:
        end = 0  # stops the clients after Ctrl-C
        pool.shutdown(wait=False)


def _measure_step(
    plan: Plan, target: Target, pressure_bytes: int, samples: list[Sample]
) -> PressureStep:
    """Read the server's memory after a step: its peaks during the step, and its use at rest."""
    assert target.monitor
    time.sleep(0.6)  # lets the engine free the last requests and report
    metrics = _read_metrics(target.client)
    at_rest = target.monitor.read()
    worst = target.monitor.take()
    active_bytes, cached_bytes, peak_bytes, prompt_cache_bytes, reported_bytes = (
        metrics.get(f"launch_{name}_bytes", 0)
        for name in ("mlx_active", "mlx_cached", "mlx_peak", "prompt_cache", "footprint")
    )
    footprint_bytes = worst.footprint_bytes or reported_bytes
    total_bytes = (at_rest.footprint_bytes or reported_bytes) + (
        0 if plan.hardware.shared else at_rest.rss_bytes
    )
    return PressureStep(
        pressure_bytes=pressure_bytes,
        min_available_bytes=worst.available_bytes,
        peak_rss_bytes=worst.rss_bytes,
        peak_device_bytes=worst.device_bytes,
        peak_footprint_bytes=footprint_bytes,
        overshoot_bytes=max(footprint_bytes - plan.budget.bytes, 0),
        available_bytes=at_rest.available_bytes,
        mlx_active_bytes=active_bytes,
        mlx_cached_bytes=cached_bytes,
        mlx_peak_bytes=peak_bytes,
        resting_bytes=total_bytes
        - cached_bytes
        - min(prompt_cache_bytes, max(active_bytes - plan.fit.weights_bytes, 0)),
        outcomes=dict(Counter(sample.outcome for sample in samples)),
    )


def _read_metrics(client: Client) -> dict[str, int]:
    status, text = client.get("/metrics")
    families = text_string_to_metric_families(text if status == 200 else "")
    return {sample.name: int(sample.value) for family in families for sample in family.samples}


@contextmanager
def _memory_hog(plan: Plan, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets how many bytes a child process holds.

    The child leaves `floor_bytes` available. That is below the host reserve, so that the engine has
    to react.
    """
    if not enabled:
        yield lambda _: None
        return
    floor_bytes = max(plan.settings.memory.host_reserve // 2, MIN_FLOOR_BYTES)
    with Child("launcher.engine.entrypoints.memory_hog", plan.engine_environ) as child:

        def send(message: object) -> None:
            try:
                child.send(message)
            except ChildEnded as error:
                raise LaunchError(f"The pressure helper ended: {error}") from None

        send((plan.hardware, floor_bytes))
        yield send
