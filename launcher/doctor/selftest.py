"""`launch doctor --verify`: the engine and both servers on this machine, on tiny random models."""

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
from launcher.tuning.servers import OURS, Target, own_server, stock_server
from launcher.tuning.workloads import BenchRequest, Workload

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # of logits, relative; a fault gives about 1

_KIND_SECONDS = 600
_KIND_BYTES = 3 * GIB  # what one engine may take while it compiles
_COMMON = {"kv.max_context": 512, "batch.prefill_step": 64}
_TIMED = {"model.lookup_tokens": 0}  # a random model repeats itself, which would flatter us
_ROWS, _ROOM_BYTES = 32, 128 * MIB  # for the server whose budget is watched
_WORKLOADS = [Workload("uniform", clients, 32, 32) for clients in (1, 8)]


def verify(environ: Mapping[str, str], progress: Progress) -> list[Check]:
    """With this machine's own profile. Of the user's settings only LAUNCH_FAST__* apply."""
    environ = {k: v for k, v in environ.items() if not re.match("LAUNCH_(?!FAST__)", k)}
    planner = Planner.gather(_COMMON, discover_config=False, environ=environ)
    dtype = "float32" if planner.hardware.family == "cpu" else "bfloat16"
    fitting = (planner.hardware.available_bytes or 0) // _KIND_BYTES
    workers = max(min(os.cpu_count() or 1, fitting), 1)
    with TemporaryDirectory() as root, ExitStack() as servers:
        kinds, served = ask(
            "launcher.engine.entrypoints.model_writer", (Path(root), dtype), environ
        )
        planner_of = {
            name: _with(planner, {"model.name": str(each)}) for name, each in kinds.items()
        }
        serving = _with(planner, {"model.name": str(served), "batch.parallel": _ROWS, **_TIMED})
        plan = serving.plan()

        def start(server: Callable[[Plan], AbstractContextManager[Target]]) -> Target:
            target = servers.enter_context(server(plan))
            target.client.burst(_WORKLOADS[-1].asks(), "first")
            return target

        def compare(kind: str) -> list[Check]:
            progress(f"Comparing {kind}")
            return _caught(kind, lambda: _compare(kind, planner_of[kind], TOLERANCES[dtype]))

        # The servers compile beside the comparisons, and are timed once those have ended. Their
        # threads must live as long as they do, since Linux ends a child with its parent's thread.
        with ThreadPoolExecutor(2) as starters:
            started = [starters.submit(start, server) for server in (own_server, stock_server)]
            with ThreadPoolExecutor(workers) as pool:
                checks = [check for found in pool.map(compare, kinds) for check in found]
            progress("Timing both servers")
            checks += _caught("speed", lambda: _time([each.result() for each in started]))
            progress("Filling a budget")
            return checks + _caught("budget", lambda: _fill(serving, plan, started[0].result()))


def report(checks: Sequence[Check]) -> list[Check]:
    """Fit to publish: with the versions, and with no user's name, path, program or variable."""
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    first = Check("versions", "ok", f"{software}, {platform.platform()}")
    return [first, *dict.fromkeys(map(_scrubbed, checks))]


def _scrubbed(check: Check) -> Check:
    if check.topic in PERSONAL_TOPICS and check.status != "ok":
        return replace(check, message="`launch doctor` has the details.")
    text = check.message
    for folder in sorted({str(Path.home()), gettempdir(), os.getcwd()}, key=len, reverse=True):
        text = text.replace(f"{folder}/", "/")  # their names may hold spaces
    text = re.sub(r"(?<![\w.])~?/[^\s,;:)'\"]+", "PATH", text)
    return replace(check, message=re.sub(rf"\b{re.escape(getpass.getuser())}\b", "USER", text))


def _with(planner: Planner, overrides: Mapping[str, object]) -> Planner:
    return planner.with_layer(flag_layer(overrides))


def _caught(topic: str, find: Callable[[], Iterator[Check]]) -> list[Check]:
    try:
        return list(find())
    except (LaunchError, TimeoutError) as error:
        return [Check(topic, "error", " ".join(str(error).split()))]


def _compare(kind: str, planner: Planner, tolerance: float) -> Iterator[Check]:
    plan = _with(planner, {"batch.parallel": 4}).plan()
    plan.check_runs()
    with Child("launcher.engine.entrypoints.verifier", plan.engine_environ) as child:
        child.send(EngineConfig.from_plan(plan))
        errors, warnings = child.receive(_KIND_SECONDS)
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    passed = all(error <= tolerance for error in errors.values())
    yield Check(kind, "ok" if passed else "error", f"{figures} (limit {tolerance:.0e})")
    yield from (Check(kind, "warning", warning) for warning in warnings)


def _time(targets: Sequence[Target]) -> Iterator[Check]:
    result = Result("bench", None)
    Bench(result, _WORKLOADS, 1, lambda _: None).run(targets)
    for run in (each for each in result.runs if each.label == OURS):
        pair = [each.summary for each in result.runs if each.workload == run.workload]
        if failures := sum(each["failures"] for each in pair):
            raise LaunchError(f"{failures} requests failed.")
        ours, stock = (each["tokens_per_second"] for each in pair)
        rates = f"{ours:.0f} tok/s, and mlx_lm.server {stock:.0f}"
        yield Check("speed", "ok", f"{run.workload.clients} at once: {rates} ({ours / stock:.2f}x)")


def _fill(planner: Planner, ample: Plan, running: Target) -> Iterator[Check]:
    """`running` has measured the overhead, so that a budget can leave just a little room."""
    fit, lines = ample.fit, json.loads(running.client.get("/v1/plan")[1])["ledger"]
    overhead = next(line for line in lines if line["name"] == ledger.OVERHEAD)
    measured = max(overhead.get("measured_bytes", 0), fit.overhead_bytes)
    size = measured + fit.weights_bytes + fit.intake_bytes(fit.context_limit) + _ROOM_BYTES
    plan = _with(planner, {"memory.budget_gib": size / GIB, "cuda.graphs": False}).plan()
    asks = [BenchRequest(16, 8)] * _ROWS
    with own_server(plan) as target:
        samples, _ = target.client.burst(asks, "budget")
        peak = target.monitor.take().footprint_bytes if target.monitor else None
    served, budget = sum(each.outcome == "ok" for each in samples), plan.budget.bytes
    wanted = format_size(_ROWS * fit.model_spec.cache_bytes(24, 16))
    room = format_size(plan.fit.room_bytes(fit.context_limit))
    load = f"{served} of {_ROWS} requests served, which wanted {wanted} of KV in a room of {room}"
    held = served == _ROWS and (peak or 0) <= budget
    seen = f"peak {format_size(peak)}" if peak else "the driver hides the peak"
    status = "error" if not held else "ok" if peak else "warning"
    yield Check("budget", status, f"{seen} of {format_size(budget)}; {load}")
