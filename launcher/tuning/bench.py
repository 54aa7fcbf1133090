"""Measuring servers over HTTP, on the same requests and in turn."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from launcher.errors import DoesNotFit
from launcher.planning.plan import Plan
from launcher.tuning.client import Client
from launcher.tuning.results import Result, Round, Run
from launcher.tuning.servers import OURS, STOCK, Target, own_server, stock_server
from launcher.tuning.workloads import BenchRequest, Workload

Progress = Callable[[str], None]


def check_context(plan: Plan, workloads: Sequence[Workload]) -> None:
    plan.check_runs()
    for workload in workloads:
        if workload.context > plan.fit.context_limit:
            raise DoesNotFit(
                f"The {workload.name} workload needs a context of {workload.context} tokens, and "
                f"the plan has {plan.fit.context_limit}. Lower --long-tokens, --prompt-tokens or "
                "--max-tokens, or raise the budget."
            )


class Bench:
    def __init__(
        self, result: Result, workloads: Sequence[Workload], repeats: int, progress: Progress
    ) -> None:
        self.result, self._workloads = result, workloads
        self._repeats, self._progress = repeats, progress
        self._seed = secrets.token_hex(4)  # a server that keeps running must not know the prompts
        self._began = time.monotonic()

    def run_plan(self, plan: Plan, rivals: Sequence[str], interleave: bool) -> None:
        """A rival is the stock server's name, or the URL of a server that is running."""
        check_context(plan, self._workloads)
        starts: list[Callable[[Plan], AbstractContextManager[Target]]] = [own_server]
        starts += [stock_server] if STOCK in rivals else []
        running = [Target(url, Client(url)) for url in rivals if url != STOCK]
        for target in running:
            target.client.choose_model(plan.fit.model_spec.name)
        self._greet(running)  # before minutes go into starting ours
        # Rounds alternate between the servers, unless two copies of the model would be too much.
        available = (plan.hardware.available_bytes or 0) - plan.settings.memory.host_reserve
        together = (
            interleave and available > 3 * plan.fit.weights_bytes + 2 * plan.fit.overhead_bytes
        )
        self.result.details["interleaved"] = together
        with self._keeping_rounds():
            for group in [starts] if together else [[start] for start in starts]:
                with ExitStack() as stack:
                    self._progress("Starting")
                    started = [stack.enter_context(start(plan)) for start in group]
                    self._greet(started)
                    self._measure([*started, *(running if own_server in group else ())])

    def run(self, targets: Sequence[Target]) -> None:
        with self._keeping_rounds():
            self._greet(targets)
            self._measure(targets)

    @contextmanager
    def _keeping_rounds(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.result.runs = [run for run in self.result.runs if run.rounds]
            if not self.result.runs:
                raise
            self._progress("Interrupted; showing the rounds that were finished")

    def _measure(self, targets: Sequence[Target]) -> None:
        try:
            self._alternate(targets)
        finally:
            for target in targets:
                if target.monitor:
                    self.result.memory += target.monitor.series(target.label, self._began)

    def _greet(self, targets: Sequence[Target]) -> None:
        for target in targets:
            self._progress(f"{target.label}, first request, to {target.client.model}")
            began = time.perf_counter()
            target.client.body(BenchRequest(1, 1), "")  # makes the calibrating request
            self.result.details.setdefault("servers", {})[target.label] = {
                "model": target.client.model,
                "start_seconds": target.start_seconds,
                "first_request_seconds": time.perf_counter() - began,
            }

    def _alternate(self, targets: Sequence[Target]) -> None:
        for number, workload in enumerate(self._workloads):
            runs = [Run(target.label, workload) for target in targets]
            self.result.runs += runs
            for repeat in range(self._repeats + 1):
                for target, run in zip(targets, runs, strict=True):
                    measured = self._round(
                        target, workload, f"{number} {repeat}", warm_up=not repeat
                    )
                    run.rounds += [measured] if repeat else []
                    run.note = run.note or self._shortage(measured)
                    if repeat:
                        run.note = run.note or _ended_early(measured, workload)
                    stage = f"{repeat}/{self._repeats}" if repeat else "warm-up"
                    self._progress(
                        f"{target.label}, {workload.name}, {workload.clients} clients, {stage}: "
                        f"{measured.tokens_per_second:.1f} tok/s"
                    )

    def _shortage(self, measured: Round) -> str:
        """The stock server's buffer cache can fill the pool, and then ours gives way."""
        plan, least = self.result.plan, measured.min_available_bytes
        short = plan and least is not None and least < 2 * plan.settings.memory.host_reserve
        return "the pool ran short; see --no-interleave" if short else ""

    def _round(self, target: Target, workload: Workload, seed: str, warm_up: bool) -> Round:
        asks = workload.asks()
        if warm_up:  # the same shapes, with short answers
            asks = [
                BenchRequest(a.prompt_tokens, min(a.max_tokens, 16), a.shared_tokens) for a in asks
            ]
        if target.monitor:
            target.monitor.take()
        samples, seconds = target.client.burst(asks, f"{self._seed} {seed}")
        return Round.of(samples, seconds, target.monitor.take() if target.monitor else None)


def _ended_early(measured: Round, workload: Workload) -> str:
    """A server that does not know `ignore_eos` has fewer tokens to set against its prefill."""
    wanted = workload.clients * workload.max_tokens
    short = measured.tokens < wanted and not measured.failures
    return f"answers ended early: {measured.tokens} of {wanted} tokens" if short else ""


def ratios_to_rivals(run: Run, runs: Sequence[Run]) -> list[float]:
    """For one of our runs, its speed over that of each other server on the same workload."""
    ours = run.summary["tokens_per_second"] if run.label == OURS else None
    rivals = [other for other in runs if other.label != OURS and other.workload == run.workload]
    speeds = (other.summary["tokens_per_second"] for other in rivals)
    return [ours / theirs for theirs in speeds if ours and theirs]
