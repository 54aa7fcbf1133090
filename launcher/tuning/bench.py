"""Benchmark servers over HTTP. All servers get the same requests, and take turns."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from launcher.errors import DoesNotFit
from launcher.planning.plan import Plan
from launcher.tuning.pooling_client import client_type
from launcher.tuning.results import Result, Round, Run
from launcher.tuning.screenshots import image_tokens
from launcher.tuning.servers import MLX_LM, OURS, Target, mlx_lm_server, own_server
from launcher.tuning.workloads import BenchRequest, Workload

Progress = Callable[[str], None]


def check_context(plan: Plan, workloads: Sequence[Workload]) -> None:
    """Raise if the plan cannot run, or if its context is too short for a workload."""
    plan.check_generates("This command")
    plan.check_runs()
    for workload in workloads:
        context = workload.context + (image_tokens(plan) if workload.name == "image" else 0)
        if context > plan.fit.context_limit:
            raise DoesNotFit(
                f"The {workload.name} workload needs a context of {context} tokens, and "
                f"the plan has {plan.fit.context_limit}. Lower --long-tokens, --prompt-tokens or "
                "--max-tokens, or raise the budget."
            )


class Bench:
    """Runs each workload on each server, and adds the measured rounds to `result`."""

    def __init__(
        self,
        result: Result,
        workloads: Sequence[Workload],
        repeats: int,
        progress: Progress,
        sampling: dict[str, float] | None = None,
    ) -> None:
        self.result = result
        self._workloads = workloads
        self._repeats = repeats
        self._progress = progress
        self._sampling = sampling or {}
        if sampling:
            result.details["sampling"] = sampling
        self._seed = secrets.token_hex(4)  # so a long-lived server has not cached the prompts
        self._began = time.monotonic()

    def run_plan(self, plan: Plan, rivals: Sequence[str], interleave: bool) -> None:
        """Start our server from `plan`, and benchmark it against `rivals`.

        A rival is "mlx-lm", which is started here too, or the URL of a running server.
        """
        model_spec = plan.fit.model_spec
        if model_spec.pooling:
            plan.check_runs()
        else:
            check_context(plan, self._workloads)
        starters: list[Callable[[Plan], AbstractContextManager[Target]]] = [own_server]
        if MLX_LM in rivals:
            starters.append(mlx_lm_server)
        running = [
            Target(url, client_type(model_spec.task)(url)) for url in rivals if url != MLX_LM
        ]
        for target in running:
            target.client.choose_model(model_spec.name)
        self._send_first_request(running)  # fail now, not after minutes of start-up
        # Rounds alternate between the servers, unless two copies of the model might not fit.
        available_bytes = (plan.hardware.available_bytes or 0) - plan.settings.memory.host_reserve
        is_interleaved = (
            interleave
            and available_bytes > 3 * plan.fit.weights_bytes + 2 * plan.fit.overhead_bytes
        )
        self.result.details["interleaved"] = is_interleaved
        with self._keep_rounds_on_interrupt():
            for group in [starters] if is_interleaved else [[start] for start in starters]:
                with ExitStack() as stack:
                    self._progress("Starting")
                    started = [stack.enter_context(start(plan)) for start in group]
                    self._send_first_request(started)
                    self._measure([*started, *(running if own_server in group else ())])

    def run(self, targets: Sequence[Target]) -> None:
        """Benchmark servers that are already running."""
        with self._keep_rounds_on_interrupt():
            self._send_first_request(targets)
            self._measure(targets)

    @contextmanager
    def _keep_rounds_on_interrupt(self) -> Iterator[None]:
        """On Ctrl-C, keep the finished rounds as the result. If there are none, re-raise."""
        try:
            yield
        except KeyboardInterrupt:
            self.result.runs = [run for run in self.result.runs if run.rounds]
            if not self.result.runs:
                raise
            self._progress("Interrupted; showing the rounds that were finished")

    def _measure(self, targets: Sequence[Target]) -> None:
        """Run all workloads on `targets`, and record their memory over time even on failure."""
        try:
            self._alternate_rounds(targets)
        finally:
            for target in targets:
                if target.monitor:
                    self.result.memory += target.monitor.series(target.label, self._began)

    def _send_first_request(self, targets: Sequence[Target]) -> None:
        """Time each server's first request, which also calibrates the client's prompt lengths."""
        for target in targets:
            self._progress(f"{target.label}, first request, to {target.client.model}")
            target.client.sampling = self._sampling
            target.client.only_chats = all(load.name == "image" for load in self._workloads)
            began = time.perf_counter()
            target.client.body(BenchRequest(1, 1), "")  # makes the calibrating request
            self.result.details.setdefault("servers", {})[target.label] = {
                "model": target.client.model,
                "start_seconds": target.start_seconds,
                "first_request_seconds": time.perf_counter() - began,
            }

    def _alternate_rounds(self, targets: Sequence[Target]) -> None:
        """Run each workload's warm-up and measured rounds, with the servers taking turns."""
        for number, workload in enumerate(self._workloads):
            runs = [Run(target.label, workload) for target in targets]
            self.result.runs += runs
            for repeat in range(self._repeats + 1):
                for target, run in zip(targets, runs, strict=True):
                    measured = self._run_round(
                        target, workload, f"{number} {repeat}", warm_up=not repeat
                    )
                    run.note = run.note or self._shortage_note(measured)
                    if repeat:
                        run.rounds.append(measured)
                        run.note = run.note or _ended_early_note(measured, workload)
                    stage = f"{repeat}/{self._repeats}" if repeat else "warm-up"
                    self._progress(
                        f"{target.label}, {workload.name}, {workload.clients} clients, {stage}: "
                        f"{measured.tokens_per_second:.1f} tok/s"
                    )

    def _shortage_note(self, measured: Round) -> str:
        """Return a note if the pool ran low on memory during the round.

        mlx-lm's buffer cache can fill the pool. Our server then backs off, which skews the result.
        """
        plan = self.result.plan
        min_available = measured.min_available_bytes
        is_short = (
            plan
            and min_available is not None
            and min_available < 2 * plan.settings.memory.host_reserve
        )
        return "the pool ran short; see --no-interleave" if is_short else ""

    def _run_round(self, target: Target, workload: Workload, seed: str, warm_up: bool) -> Round:
        requests = workload.requests()
        if warm_up:  # the same prompt lengths, with short completions
            requests = [
                replace(request, max_tokens=min(request.max_tokens, 16)) for request in requests
            ]
        if target.monitor:
            target.monitor.take()
        samples, seconds = target.client.burst(requests, f"{self._seed} {seed}")
        return Round.of(samples, seconds, target.monitor.take() if target.monitor else None)


def _ended_early_note(measured: Round, workload: Workload) -> str:
    """Return a note if the completions were shorter than requested.

    A server that does not support `ignore_eos` spreads its prefill time over fewer tokens.
    """
    num_expected = workload.clients * workload.max_tokens
    is_short = measured.tokens < num_expected and not measured.failures
    return f"answers ended early: {measured.tokens} of {num_expected} tokens" if is_short else ""


def ratios_to_rivals(run: Run, runs: Sequence[Run]) -> dict[str, float]:
    """Return the speed of `run` over each rival's on the same workload, if `run` is ours."""
    our_speed = run.summary["tokens_per_second"] if run.label == OURS else None
    rivals = [rival for rival in runs if rival.label != OURS and rival.workload == run.workload]
    speeds = {rival.label: rival.summary["tokens_per_second"] for rival in rivals}
    return {label: our_speed / speed for label, speed in speeds.items() if our_speed and speed}
