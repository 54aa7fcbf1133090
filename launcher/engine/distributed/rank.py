"""The life of one rank's engine process: meet, link, load, and then lead or follow.

MLX cannot open its links twice, and waits without end for a rank that has gone. So the process ends
whenever any rank is lost, and the one that its parent starts next meets the others again.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
from launcher.engine.distributed.parallel_runner import PARTS, ParallelRunner
from launcher.engine.distributed.process_group import open_group, opening_notice
from launcher.engine.distributed.rank_worker import RankWorker
from launcher.engine.distributed.rendezvous import Rendezvous
from launcher.engine.distributed.ring_buffers import returning_buffers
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
from launcher.planning.cluster.links import returns_buffers

_BLAME_SECONDS = 1  # a broken link fails every rank, and the watch must first name the one at fault

log = logging.getLogger("launcher")


class Rank:
    def __init__(
        self,
        order: Start,
        read: Callable[[], Reading],
        tell: Callable[[object], None],
        offer: Callable[[object], None],
    ) -> None:
        """`tell` sends a message to the parent, from any thread. `offer` never waits for it.

        A rank that waited for a stopped parent would hang the others, who still hear its beats.
        """
        self._order, self._read, self._tell, self._offer = order, read, tell, offer
        self._reason = ""
        self._channels: list[ControlChannel] = []
        self._ending, self._told = threading.Lock(), 0.0

    @contextmanager
    def running(self) -> Iterator[tuple[Engine, EngineInfo]]:
        """Only rank 0 has an engine. On the others this never comes as far as its body."""
        try:
            yield self._start()
        except Exception as error:
            if not self._channels:
                raise
            time.sleep(_BLAME_SECONDS)
            self._ending.acquire()  # that the others now leave is no news
            for channel in self._channels:
                channel.send(wire.Failed(str(error) or type(error).__name__))
            if isinstance(error, LaunchError):
                raise
            log.exception("A step failed")
            raise LaunchError(f"The model failed: {error}") from None

    def _start(self) -> tuple[Engine, EngineInfo]:
        config, folders = self._order.config, self._order.folders
        check_unchanged(
            folders[0], config.estimate.model_spec
        )  # or the others would find our terms differ
        cluster, terms = config.settings.cluster, config_fingerprint(config, folders[0])
        self._channels, port = Rendezvous(cluster, terms, self._wait, self._lose).hold()
        self._wait(opening_notice(cluster))
        with returning_buffers() if returns_buffers(cluster, config.hardware) else nullcontext():
            group = open_group(cluster, port)
        self._wait("")
        kind = PARTS[cluster.split]
        with kind.alone(compiles="MLX_DISABLE_COMPILE" not in config.mlx_environ):
            config, executor, warnings = load_executor(config, folders, self._read)
            calibration = CapacityProfiler(
                config, executor, self._read, None, self._order.overhead_bytes
            )
        part = kind(executor.runner, group, executor.counts)
        part.link()
        if cluster.rank:
            self._follow(part, calibration, warnings)
        return self._lead(part, calibration, warnings)

    def _follow(
        self, part: ParallelRunner, calibration: CapacityProfiler, warnings: tuple[str, ...]
    ) -> NoReturn:
        def ready(room: Capacity) -> None:
            self._tell(EngineInfo(room, {}, {}, {}))

        warnings += tuple(part.runner.graph_runner.warnings if part.runner.graph_runner else ())
        RankWorker(self._channels[0], part, calibration, warnings, ready, self._alive).follow()

    def _lead(
        self, part: ParallelRunner, calibration: CapacityProfiler, warnings: tuple[str, ...]
    ) -> tuple[Engine, EngineInfo]:
        config, executor = calibration.config, calibration.executor
        peers, others = WorkerGroup(self._channels, part, self._alive), list[wire.Measured]()
        executor.distributed_forward, limits = peers.forward, SchedulerConfig.of(config.settings)

        def build(own: Capacity) -> Engine:
            others[:] = peers.measure()
            for rank, each in enumerate(others, 1):
                part.check_suits(each.stores, config.settings.cluster.name(rank))
            room = ClusterCapacity.across(config, own, others)
            room.check_holds(config.estimate.short_context)
            peers.scales, cached = room.costs.scales[1:], limits.prompt_cache_bytes
            if config.resolved.set_by_user("prompt_cache.limit"):
                cached = room.costs.count_cap(cached)
            scheduler = Scheduler(replace(limits, prompt_cache_bytes=cached), room)
            batches = config.settings.cluster.batches or 1
            return DriverEngine(
                scheduler, executor, calibration.memory_monitor, False, peers=peers, batches=batches
            )

        assert config.parallel
        compiles = any(rank.compiles_kernels for rank in config.parallel.ranks)
        engine, readback = finish_engine(calibration, build, compiles, warnings)
        theirs = [f"Rank {n}: {w}" for n, each in enumerate(others, 1) for w in each.warnings]
        values = readback.settings | {"prompt_cache.limit": limits.prompt_cache_bytes}
        return engine, replace(readback, settings=values, warnings=(*readback.warnings, *theirs))

    def _wait(self, reason: str) -> None:
        send = self._offer if reason == self._reason else self._tell
        self._reason = reason
        send(Waiting(reason))

    def _alive(self) -> None:
        if time.monotonic() - self._told > POLL_SECONDS:
            self._told = time.monotonic()
            self._offer(Update())

    def _lose(self, message: str) -> NoReturn:
        with self._ending:
            self._tell(RankLost(message))
            os._exit(1)
