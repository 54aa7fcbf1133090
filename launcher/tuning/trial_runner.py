"""Running trials in a child, which is replaced when it crashes or a setting needs a reload."""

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

# Settings that a loaded engine can take on.
_LIVE = ("batch.", "allocator.", "prompt_cache.", "server.", "kv.budget", "kv.max_context")
_GRACE_SECONDS = 10


class TrialFailed(LaunchError):
    pass


def load_key(plan: Plan) -> str:
    """Equal for plans that can share one loaded model."""
    return repr(
        [plan.merged[key].value for key in plan.merged.history if not key.startswith(_LIVE)]
    )


class Trials:
    def __init__(self, plan: Plan, workload: Workload) -> None:
        self.workload, self.loads = workload, 0
        self.memory: list[dict[str, Any]] = []
        self._folders = fetch_models(plan.settings)
        self._stack, self._loaded = ExitStack(), ""
        self._began = time.monotonic()

    def close(self) -> None:
        if self._loaded:
            self.memory += self._monitor.series("trials", self._began)
        self._stack.close()
        self._loaded = ""

    def measure(self, plan: Plan, deadline: float, give_up_seconds: float = 1e9) -> Round:
        """A round that is given up counts as far as it got. Raises TimeoutError at `deadline`."""
        try:
            if load_key(plan) != self._loaded:
                self._start(plan)
            config = EngineConfig.from_plan(plan)
            trial = Trial(config, self._folders, self.workload.asks(), give_up_seconds)
            self._child.send(trial)
            self._receive(deadline)
            self._monitor.take()
            hung = time.monotonic() + 2 * give_up_seconds + _GRACE_SECONDS
            samples, seconds = self._receive(min(deadline, hung))
        except (LaunchError, TimeoutError) as error:
            hangs = isinstance(error, TimeoutError)
            cause = "it hung" if hangs else error
            self.close()
            if hangs and time.monotonic() >= deadline:
                raise
            raise TrialFailed(f"The trial failed: {cause}") from None
        return Round.of(samples, seconds, self._monitor.take())

    def _start(self, plan: Plan) -> None:
        self.close()
        enter = self._stack.enter_context
        self._child = enter(Child("launcher.tuning.trial_child", plan.engine_environ))
        self._monitor = enter(Monitor(plan.hardware, self._child.process.pid))
        self._loaded, self.loads = load_key(plan), self.loads + 1

    def _receive(self, deadline: float) -> Any:
        return self._child.receive(min(max(deadline - time.monotonic(), 1e-3), 1e6))
