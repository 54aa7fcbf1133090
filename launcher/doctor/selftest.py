"""`launch doctor --verify`: test the engine on this machine, with tiny random models.

It checks the logits of each kind of model, compares speed with mlx_lm.server, and checks that a
server under load stays inside a tight budget.
"""

import getpass
import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from launcher.doctor.checks import PERSONAL_TOPICS, Check
from launcher.engine.protocol.config import EngineConfig
from launcher.errors import LaunchError
from launcher.ipc.child import Child, ask
from launcher.planner import Planner
from launcher.planning import ledger
from launcher.planning.plan import Plan
from launcher.settings.layers import flag_layer
from launcher.settings.sizes import GIB, MIB, format_size
from launcher.tuning.bench import Bench, Progress
from launcher.tuning.results import Result, versions
from launcher.tuning.servers import OURS, Target, mlx_lm_server, own_server
from launcher.tuning.workloads import BenchRequest, Workload

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # relative error in logits; a bug gives about 1

_COMPARE_TIMEOUT_SECONDS = 600
_ENGINE_BYTES = 3 * GIB  # what one engine may take while it compiles
_COMMON_SETTINGS = {"kv.max_context": 512, "batch.prefill_step": 64}
# A random model repeats itself, so n-gram drafts would inflate our speed.
_TIMING_SETTINGS = {"model.lookup_tokens": 0}
_NUM_REQUESTS = 32  # sent at once in the budget check
_CAPACITY_BYTES = 128 * MIB  # left for those requests
_WORKLOADS = [Workload("uniform", clients, 32, 32) for clients in (1, 8)]


def verify(environ: Mapping[str, str], progress: Progress) -> list[Check]:
    """Run the self-test with this machine's profile.

    Of the user's settings, only LAUNCH_FAST__* variables apply.
    """
    environ = {
        name: value for name, value in environ.items() if not re.match("LAUNCH_(?!FAST__)", name)
    }
    planner = Planner.gather(_COMMON_SETTINGS, discover_config=False, environ=environ)
    # The CPU kernels round a quantized matmul's input, so they cannot meet float32's tolerance.
    is_exact = planner.hardware.backend.name == "cpu" and not planner.hardware.compiler
    dtype = "float32" if is_exact else "bfloat16"
    max_engines = (planner.hardware.available_bytes or 0) // _ENGINE_BYTES
    num_workers = max(min(os.cpu_count() or 1, max_engines), 1)
    with TemporaryDirectory() as root, ExitStack() as servers:
        folders, served_folder = ask(
            "launcher.engine.entrypoints.model_writer", (Path(root), dtype), environ
        )
        planners = {
            name: _with_flags(planner, {"model.name": str(folder)})
            for name, folder in folders.items()
        }
        serving = _with_flags(
            planner,
            {"model.name": str(served_folder), "batch.parallel": _NUM_REQUESTS, **_TIMING_SETTINGS},
        )
        plan = serving.plan()

        def start(server: Callable[[Plan], AbstractContextManager[Target]]) -> Target:
            target = servers.enter_context(server(plan))
            target.client.burst(_WORKLOADS[-1].requests(), "first")
            return target

        def compare(kind: str) -> list[Check]:
            progress(f"Comparing {kind}")
            return _run_checks(kind, lambda: _check_logits(kind, planners[kind], TOLERANCES[dtype]))

        # The servers start and compile during the logit checks, and are timed after them. The
        # threads that start the servers must outlive them: on Linux, a child process is ended when
        # the thread that spawned it exits.
        with ThreadPoolExecutor(2) as starters:
            started = [starters.submit(start, server) for server in (own_server, mlx_lm_server)]
            with ThreadPoolExecutor(num_workers) as pool:
                checks = [
                    check for kind_checks in pool.map(compare, folders) for check in kind_checks
                ]
            progress("Timing both servers")
            checks += _run_checks(
                "speed", lambda: _check_speed([future.result() for future in started])
            )
            progress("Filling a budget")
            return checks + _run_checks(
                "budget", lambda: _check_budget(serving, plan, started[0].result())
            )


def report(checks: Sequence[Check]) -> list[Check]:
    """Return the checks in a form that is safe to publish in a bug report.

    The software versions are added. The user's name, paths, programs and variables are removed.
    """
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    first = Check("versions", "ok", f"{software}, {platform.platform()}")
    return [first, *dict.fromkeys(map(_scrubbed, checks))]


def _scrubbed(check: Check) -> Check:
    if check.topic in PERSONAL_TOPICS and check.status != "ok":
        return replace(check, message="`launch doctor` has the details.")
    text = check.message
    for folder in sorted({str(Path.home()), gettempdir(), os.getcwd()}, key=len, reverse=True):
        text = text.replace(f"{folder}/", "/")  # a space in these would stop the pattern below
    text = re.sub(r"(?<![\w.])~?/[^\s,;:)'\"]+", "PATH", text)
    return replace(check, message=re.sub(rf"\b{re.escape(getpass.getuser())}\b", "USER", text))


def _with_flags(planner: Planner, overrides: Mapping[str, object]) -> Planner:
    return planner.with_layer(flag_layer(overrides))


def _run_checks(topic: str, run: Callable[[], Iterator[Check]]) -> list[Check]:
    """Collect the checks that `run` yields. If it fails, return one error under `topic`."""
    try:
        return list(run())
    except (LaunchError, TimeoutError) as error:
        return [Check(topic, "error", " ".join(str(error).split()))]


def _check_logits(kind: str, planner: Planner, tolerance: float) -> Iterator[Check]:
    """Compare one kind of model's logits with the reference, in a child process."""
    plan = _with_flags(planner, {"batch.parallel": 4}).plan()
    plan.check_runs()
    with Child("launcher.engine.entrypoints.verifier", plan.engine_environ) as child:
        child.send(EngineConfig.from_plan(plan))
        errors, warnings = child.receive(_COMPARE_TIMEOUT_SECONDS)
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    passed = all(error <= tolerance for error in errors.values())
    yield Check(kind, "ok" if passed else "error", f"{figures} (limit {tolerance:.0e})")
    yield from (Check(kind, "warning", warning) for warning in warnings)


def _check_speed(targets: Sequence[Target]) -> Iterator[Check]:
    """Benchmark our server and mlx_lm.server, and yield their throughput for each workload."""
    result = Result("bench", None)
    Bench(result, _WORKLOADS, 1, lambda _: None).run(targets)
    for run in (candidate for candidate in result.runs if candidate.label == OURS):
        pair = [
            candidate.summary for candidate in result.runs if candidate.workload == run.workload
        ]
        if num_failures := sum(candidate["failures"] for candidate in pair):
            raise LaunchError(f"{num_failures} requests failed.")
        our_rate, mlx_lm_rate = (candidate["tokens_per_second"] for candidate in pair)
        rates = f"{our_rate:.0f} tok/s, and mlx_lm.server {mlx_lm_rate:.0f}"
        yield Check(
            "speed",
            "ok",
            f"{run.workload.clients} at once: {rates} ({our_rate / mlx_lm_rate:.2f}x)",
        )


def _check_budget(planner: Planner, ample_plan: Plan, running: Target) -> Iterator[Check]:
    """Overload a server that has a tight budget, and check its peak footprint.

    `running` is a server started from `ample_plan`. Its measured overhead is used to choose a
    budget that leaves only _CAPACITY_BYTES for requests.
    """
    estimate = ample_plan.fit
    ledger_lines = json.loads(running.client.get("/v1/plan")[1])["ledger"]
    overhead = next(line for line in ledger_lines if line["name"] == ledger.OVERHEAD)
    overhead_bytes = max(overhead.get("measured_bytes", 0), estimate.overhead_bytes)
    tight_budget_bytes = (
        overhead_bytes
        + estimate.weights_bytes
        + estimate.intake_bytes(estimate.context_limit)
        + _CAPACITY_BYTES
    )
    plan = _with_flags(
        planner, {"memory.budget_gib": tight_budget_bytes / GIB, "cuda.graphs": False}
    ).plan()
    requests = [BenchRequest(16, 8)] * _NUM_REQUESTS
    with own_server(plan) as target:
        samples, _ = target.client.burst(requests, "budget")
        peak_bytes = target.monitor.take().footprint_bytes if target.monitor else None
    num_served = sum(sample.outcome == "ok" for sample in samples)
    budget_bytes = plan.budget.bytes
    kv_needed = format_size(_NUM_REQUESTS * estimate.model_spec.cache_bytes(24, 16))
    capacity = format_size(plan.fit.available_bytes(estimate.context_limit))
    load = (
        f"{num_served} of {_NUM_REQUESTS} requests served, "
        f"which wanted {kv_needed} of KV in a room of {capacity}"
    )
    passed = num_served == _NUM_REQUESTS and (peak_bytes or 0) <= budget_bytes
    peak_text = f"peak {format_size(peak_bytes)}" if peak_bytes else "the driver hides the peak"
    if not passed:
        status = "error"
    elif peak_bytes:
        status = "ok"
    else:
        status = "warning"
    yield Check("budget", status, f"{peak_text} of {format_size(budget_bytes)}; {load}")
