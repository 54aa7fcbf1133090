"""Start one rank's engine: rendezvous, open MLX's group, load, then run as driver or worker.

MLX cannot open its group twice, and waits forever for a rank that has gone. So this process exits
whenever any rank is lost. Its parent then starts a new process, which joins a new rendezvous.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from launcher.engine.core.capacity_profiler import CapacityProfiler
from launcher.engine.core.engine import Engine
from launcher.engine.core.startup import finish_engine, load_executor
from launcher.engine.distributed import wire
from launcher.engine.distributed.capacity import ClusterCapacity
from launcher.engine.distributed.config_fingerprint import config_fingerprint
from launcher.engine.distributed.control_channel import ControlChannel
from launcher.engine.distributed.driver_engine import DriverEngine
from launcher.engine.distributed.parallel_runner import RUNNERS_BY_SPLIT, ParallelRunner
from launcher.engine.distributed.process_group import open_group, opening_notice
from launcher.engine.distributed.rank_worker import RankWorker
from launcher.engine.distributed.rendezvous import Rendezvous
from launcher.engine.distributed.worker_group import WorkerGroup
from launcher.engine.model.unchanged import check_unchanged
from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.messages import Start, Update, Waiting
from launcher.engine.protocol.stats import EngineInfo
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.errors import LaunchError, RankLost
from launcher.hardware.gauge import Reading

# A broken link raises on every rank. Wait this long, so that the control channel can first report
# which rank is at fault.
_BLAME_SECONDS = 1

log = logging.getLogger("launcher")


class Rank:
    """One rank of a cluster, inside its engine process."""

    def __init__(
        self,
        start: Start,
        read_memory: Callable[[], Reading],
        send: Callable[[object], None],
        offer: Callable[[object], None],
    ) -> None:
        """Take two ways to message the parent: `send` works from any thread, `offer` never blocks.

        Routine messages use `offer`. A rank that blocked on a suspended parent would hang the other
        ranks, which would still receive its heartbeats.
        """
        self._start_message = start
        self._read_memory = read_memory
        self._send = send
        self._offer = offer
        self._wait_reason = ""
        self._channels: list[ControlChannel] = []
        self._exit_lock = threading.Lock()  # only the first cause of an exit is reported
        self._last_alive_time = 0.0

    @contextmanager
    def running(self) -> Iterator[tuple[Engine, EngineInfo]]:
        """Start the rank and yield its engine. Report any failure to the other ranks.

        Only rank 0 has an engine. The other ranks stay in their worker loop, and never yield.
        """
        try:
            yield self._start()
        except Exception as error:
            if not self._channels:
                raise
            time.sleep(_BLAME_SECONDS)
            self._exit_lock.acquire()  # the other ranks will now exit; do not report them as lost
            for channel in self._channels:
                channel.send(wire.Failed(str(error) or type(error).__name__))
            if isinstance(error, LaunchError):
                raise
            log.exception("A step failed")
            raise LaunchError(f"The model failed: {error}") from None

    def _start(self) -> tuple[Engine, EngineInfo]:
        config = self._start_message.config
        folders = self._start_message.folders
        cluster = config.settings.cluster
        # Check first, or a changed folder would be reported as a mismatch between the ranks.
        check_unchanged(folders[0], config.estimate.model_spec)
        fingerprint = config_fingerprint(config, folders[0])
        rendezvous = Rendezvous(cluster, fingerprint, self._report_waiting, self._exit_on_loss)
        self._channels, port = rendezvous.connect()

        self._report_waiting(opening_notice(cluster))
        group = open_group(cluster, port)
        self._report_waiting("")

        runner_type = RUNNERS_BY_SPLIT[cluster.split]
        with runner_type.running_alone(compiles="MLX_DISABLE_COMPILE" not in config.mlx_environ):
            config, executor, warnings = load_executor(config, folders, self._read_memory)
            profiler = CapacityProfiler(
                config, executor, self._read_memory, None, self._start_message.overhead_bytes
            )
        parallel_runner = runner_type(executor.runner, group, executor.counts)
        parallel_runner.connect()
        if cluster.rank:
            self._run_worker(parallel_runner, profiler, warnings)
        return self._start_driver(parallel_runner, profiler, warnings)

    def _run_worker(
        self, parallel_runner: ParallelRunner, profiler: CapacityProfiler, warnings: tuple[str, ...]
    ) -> NoReturn:
        def report_ready(capacity: Capacity) -> None:
            self._send(EngineInfo(capacity, {}, {}, {}))

        if graph_runner := parallel_runner.runner.graph_runner:
            warnings += tuple(graph_runner.warnings)
        RankWorker(
            self._channels[0], parallel_runner, profiler, warnings, report_ready, self._report_alive
        ).run()

    def _start_driver(
        self, parallel_runner: ParallelRunner, profiler: CapacityProfiler, warnings: tuple[str, ...]
    ) -> tuple[Engine, EngineInfo]:
        """Build rank 0's engine, with a scheduler that admits against every rank's capacity."""
        config = profiler.config
        executor = profiler.executor
        cluster = config.settings.cluster
        scheduler_config = SchedulerConfig.of(config.settings)
        workers = WorkerGroup(self._channels, parallel_runner, self._report_alive)
        executor.distributed_forward = workers.forward
        measurements: list[wire.Measured] = []  # the workers' latest

        def build(local_capacity: Capacity) -> Engine:
            measurements[:] = workers.measure()
            for rank, measured in enumerate(measurements, 1):
                parallel_runner.check_compatible(measured.stores, cluster.name(rank))
            capacity = ClusterCapacity.across(config, local_capacity, measurements)
            capacity.check_holds(config.estimate.short_context)
            workers.scales = capacity.costs.scales[1:]
            cache_bytes = scheduler_config.prompt_cache_bytes
            if config.resolved.set_by_user("prompt_cache.limit"):  # then it holds on every node
                cache_bytes = capacity.costs.count_cap(cache_bytes)
            return DriverEngine(
                Scheduler(replace(scheduler_config, prompt_cache_bytes=cache_bytes), capacity),
                executor,
                profiler.memory_monitor,
                workers=workers,
                max_microbatches=cluster.batches or 1,
            )

        assert config.parallel
        needs_warmup = any(rank.compiles_kernels for rank in config.parallel.ranks)
        engine, engine_info = finish_engine(profiler, build, needs_warmup, warnings)
        worker_warnings = [
            f"Rank {rank}: {warning}"
            for rank, measured in enumerate(measurements, 1)
            for warning in measured.warnings
        ]
        # Report the limit in real bytes, not in the scheduler's scaled ones.
        real_limit = {"prompt_cache.limit": scheduler_config.prompt_cache_bytes}
        return engine, replace(
            engine_info,
            settings=engine_info.settings | real_limit,
            warnings=(*engine_info.warnings, *worker_warnings),
        )

    def _report_waiting(self, reason: str) -> None:
        """Tell the parent what start-up is waiting for. A repeat of the reason may be dropped."""
        send = self._offer if reason == self._wait_reason else self._send
        self._wait_reason = reason
        send(Waiting(reason))

    def _report_alive(self) -> None:
        """Send the parent an empty update, at most once every POLL_SECONDS."""
        if time.monotonic() - self._last_alive_time > POLL_SECONDS:
            self._last_alive_time = time.monotonic()
            self._offer(Update())

    def _exit_on_loss(self, message: str) -> NoReturn:
        """Tell the parent that a rank is lost, and exit. A channel's reader thread calls this."""
        with self._exit_lock:
            self._send(RankLost(message))
            os._exit(1)
