"""Run trials in a child process, which is replaced if it crashes or a setting needs a reload."""

import time
from contextlib import ExitStack
from typing import Any

from launcher.checkpoint import fetch_models
from launcher.engine.protocol.config import EngineConfig
from launcher.errors import LaunchError
from launcher.ipc.child import Child
from launcher.planning.plan import Plan
from launcher.tuning.monitor import Monitor
from launcher.tuning.results import Round
from launcher.tuning.trial_child import Trial
from launcher.tuning.workloads import Workload

# Settings that can change without reloading the model.
_NO_RELOAD_KEYS = (
    "batch.",
    "allocator.",
    "prompt_cache.",
    "server.",
    "kv.budget",
    "kv.max_context",
)
_GRACE_SECONDS = 10


class TrialFailed(LaunchError):
    """The child crashed, hung or reported an error during a trial."""


def load_key(plan: Plan) -> str:
    """Return a key that is equal for plans that can share one loaded model."""
    return repr(
        [
            plan.merged[key].value
            for key in plan.merged.history
            if not key.startswith(_NO_RELOAD_KEYS)
        ]
    )


class Trials:
    """Measures one workload under different plans, reloading the model only when necessary."""

    def __init__(self, plan: Plan, workload: Workload) -> None:
        self.workload = workload
        self.loads = 0
        self.memory: list[dict[str, Any]] = []
        self._folders = fetch_models(plan.settings)
        self._stack = ExitStack()
        self._loaded_key = ""
        self._began = time.monotonic()

    def close(self) -> None:
        if self._loaded_key:
            self.memory += self._monitor.series("trials", self._began)
        self._stack.close()
        self._loaded_key = ""

    def measure(self, plan: Plan, deadline: float, give_up_seconds: float = 1e9) -> Round:
        """Run one round under `plan`. Raise TimeoutError at `deadline`.

        After `give_up_seconds` the round is cut short, and the tokens generated so far are counted.
        """
        try:
            if load_key(plan) != self._loaded_key:
                self._start(plan)
            config = EngineConfig.from_plan(plan)
            trial = Trial(config, self._folders, self.workload.requests(), give_up_seconds)
            self._child.send(trial)
            self._receive(deadline)  # the warm-up is over
            self._monitor.take()
            hang_deadline = time.monotonic() + 2 * give_up_seconds + _GRACE_SECONDS
            samples, seconds = self._receive(min(deadline, hang_deadline))
        except (LaunchError, TimeoutError) as error:
            timed_out = isinstance(error, TimeoutError)
            cause = "it hung" if timed_out else error
            self.close()
            if timed_out and time.monotonic() >= deadline:
                raise
            raise TrialFailed(f"The trial failed: {cause}") from None
        return Round.of(samples, seconds, self._monitor.take())

    def _start(self, plan: Plan) -> None:
        self.close()
        enter = self._stack.enter_context
        self._child = enter(Child("launcher.tuning.trial_child", plan.engine_environ))
        self._monitor = enter(Monitor(plan.hardware, self._child.process.pid))
        self._loaded_key = load_key(plan)
        self.loads = self.loads + 1

    def _receive(self, deadline: float) -> Any:
        return self._child.receive(min(max(deadline - time.monotonic(), 1e-3), 1e6))
