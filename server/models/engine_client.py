"""Running the engine in a child process, and restarting it when it dies or stalls."""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import psutil

from launcher.engine.protocol.messages import Cancel, Lend, Start, Stop, Submit, Update, Waiting
from launcher.engine.protocol.request import EngineOutput, Failure, FailureCode, Request
from launcher.engine.protocol.stats import EngineInfo, EngineStats
from launcher.errors import FolderChanged, LaunchError, RankLost, SettingsError
from launcher.ipc.child import LENGTH, Child, frame
from launcher.planning.ledger import OVERHEAD

BACK_OFF_SECONDS = (0.5, 1, 2, 4)  # one more failure in a row ends the server
HEALTHY_SECONDS = 60  # an engine that lasted this long resets the count of failures
BUSY_STALL_FACTOR = 40  # a silent engine that still uses the CPU gets this many timeouts

log = logging.getLogger("launcher")


class EngineDied(LaunchError):
    """The engine ended or stalled without giving a reason, so another try may well succeed."""


@dataclass
class InflightRequest:
    """An unfinished engine request, and the callback for its outputs."""

    request: Request
    deliver: Callable[[EngineOutput], None]
    admitted: bool = False  # False while it waits for its model's turn
    started: bool = False  # True once it runs; it then fails if the engine dies
    arrived: float = field(default_factory=time.monotonic)


class EngineClient:
    """The server's side of one model's engine process.

    It keeps every unfinished request, so those that had not started survive a restart.
    """

    def __init__(self, stall_seconds: float, files: Sequence[int] = ()) -> None:
        """`files` are descriptors that each engine inherits."""
        self._files = files
        self.inflight: dict[int, InflightRequest] = {}
        self.engine_info: EngineInfo | None = None  # of the latest engine that became ready
        self.stats = EngineStats()
        self.restarts = 0
        self.loads = 0
        self.load_seconds: dict[str, float] = {}  # of the latest load, by phase
        self.pid: int | None = None
        self.loan_bytes = 0  # what its prompt cache may hold beyond the budget
        self.open = True  # whether new requests go to the engine
        self.missing_rank = ""  # in a cluster, which rank it lacks and why
        self.on_ready: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None  # a request has come or gone
        self._stall_seconds = stall_seconds
        self._writer: asyncio.StreamWriter | None = None  # while the engine is ready
        self._loaded = False  # whether the latest engine became ready
        self._was_unloaded = False  # whether it was still serving when it was told to stop
        self._earlier_stats = EngineStats()  # the counts of the engines that have ended
        self._spawned_at = 0.0
        self._heard_since_poll = False
        self._num_sent = 0  # messages to the engine
        self._num_handled = 0  # those of them that it has acted on
        self._catch_up_callbacks: deque[tuple[int, Callable[[], None]]] = deque()

    @property
    def ready(self) -> bool:
        return self._writer is not None

    @property
    def waiting(self) -> int:
        """The number of requests in the engine's queue, and of those not yet sent to it."""
        unsent = sum(not (self.ready and entry.admitted) for entry in self.inflight.values())
        return self.stats.waiting + unsent

    def submit(self, requests: Sequence[Request], deliver: Callable[[EngineOutput], None]) -> None:
        """Send requests to the engine, or keep them until its model's turn comes."""
        entries = {request.id: InflightRequest(request, deliver) for request in requests}
        self.inflight |= entries
        if self.open:
            self._send_to_engine(entries.values())
        self.on_change()

    def reopen(self) -> None:
        """Start a turn: send the requests that were kept, and from now on every new one."""
        self.open = True
        self._send_to_engine(entry for entry in self.inflight.values() if not entry.admitted)

    def when_caught_up(self, notify: Callable[[], None]) -> None:
        """Call `notify` once the engine has handled every message sent so far.

        During a long step, the engine still holds the memory of requests that were cancelled.
        """
        self._catch_up_callbacks.append((self._num_sent, notify))
        self._note_handled(self._num_handled)

    def lend(self, loan_bytes: int) -> None:
        """Set the prompt cache's loan. The engine is within it once it has caught up."""
        self.loan_bytes = loan_bytes
        self._send(Lend(loan_bytes))

    def cancel(self, request_id: int) -> None:
        if entry := self.inflight.pop(request_id, None):
            if entry.admitted:
                self._send(Cancel(request_id))
            self.on_change()

    def fail(
        self, message: str, code: FailureCode = "engine_error", *, only_started: bool = False
    ) -> None:
        """End the unfinished requests with an error: all of them, or those that had started."""
        for request_id, entry in list(self.inflight.items()):
            if request_id in self.inflight and (entry.started or not only_started):
                self.cancel(request_id)
                entry.deliver(EngineOutput(request_id, failure=Failure(code, message)))

    async def run(self, start: Start) -> None:
        """Keep an engine running until this task is cancelled, and then stop it gracefully.

        Raises LaunchError when the engine cannot be started, or cannot be kept up. The first load
        gets one more try if the engine died in it, and none if the engine refused to load.
        """
        failures = 0
        has_served = False
        while True:
            if self.engine_info:
                overhead_bytes = self.engine_info.measured.get(OVERHEAD)
                # After a crash or a failed check, everything is checked and measured again.
                is_sound = self._was_unloaded and not self.engine_info.warnings
                earlier = self.engine_info if is_sound else None
                start = replace(start, overhead_bytes=overhead_bytes, earlier=earlier)
            began = time.monotonic()
            error = await self._run_engine(start)
            has_served |= self._loaded
            if self._loaded and time.monotonic() - began >= HEALTHY_SECONDS:
                failures = 0
            if isinstance(error, RankLost):  # no fault of this machine's, so it never gives up
                self._wait_for_ranks(str(error))
                await asyncio.sleep(BACK_OFF_SECONDS[0])
                self.restarts += 1
                continue
            self.fail(f"{error} Send the request again.", only_started=True)
            is_first_death = isinstance(error, EngineDied) and not failures
            if isinstance(error, SettingsError | FolderChanged) or not (
                has_served or is_first_death
            ):
                raise error
            if failures == len(BACK_OFF_SECONDS):
                raise LaunchError(f"{error} That is {failures + 1} failures in a row; giving up.")
            log.error("%s%s Restarting in %g s.", start.label, error, BACK_OFF_SECONDS[failures])
            await asyncio.sleep(BACK_OFF_SECONDS[failures])
            failures += 1
            self.restarts += 1

    async def _run_engine(self, start: Start) -> LaunchError:
        """Run one engine process until it ends, and return why it did."""
        environ = start.config.process_environ
        self._loaded = False
        self._was_unloaded = False
        self._spawned_at = time.monotonic()
        with Child(
            "launcher.engine.entrypoints.worker", environ, quiet=False, files=self._files
        ) as child:
            self.pid = child.process.pid
            reader, writer = await asyncio.open_connection(sock=child.socket.dup())
            writer.write(frame(start))
            tasks = [
                asyncio.create_task(self._listen(reader, writer)),
                asyncio.create_task(self._watch_for_stall(child.process.pid)),
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                if self.ready and not start.config.settings.cluster.rank:
                    self._writer = None
                    self._was_unloaded = True
                    writer.write(frame(Stop()))
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                raise
            finally:
                self._writer = self.pid = None
                self.stats = self._earlier_stats = EngineStats(
                    counts=self.stats.counts, clears=self.stats.clears
                )
                self._note_handled(self._num_sent)
                for task in tasks:
                    task.cancel()
                writer.close()
                await asyncio.to_thread(child.close)
        if error := done.pop().result():
            return error
        ending = f"The engine process ended with {child.ending}."
        if self.missing_rank:
            return RankLost(f"{self.missing_rank} {ending}")
        return EngineDied(ending)

    async def _listen(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> LaunchError | None:
        """Handle the engine's messages until it stops, and return its error if it sent one."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                message = pickle.loads(await reader.readexactly(size))
                self._heard_since_poll = True
                if isinstance(message, Stop):
                    break
                if isinstance(message, LaunchError):
                    return message
                if isinstance(message, Waiting):
                    self._wait_for_ranks(message.reason)
                    continue
                if isinstance(message, Update):
                    self._apply(message)
                    await asyncio.sleep(0)  # readers get a turn, even if updates have piled up
                    continue
                self.engine_info = message
                timed = message.phase_seconds
                untimed_seconds = time.monotonic() - self._spawned_at - sum(timed.values())
                self.load_seconds = {"process start": untimed_seconds, **timed}
                self._writer = writer
                self._loaded = True
                self.loads += 1
                if self.loan_bytes:  # it is a restarted engine
                    self._send(Lend(self.loan_bytes))
                self._send_to_engine(entry for entry in self.inflight.values() if entry.admitted)
                self.on_ready()
        return None

    async def _watch_for_stall(self, pid: int) -> LaunchError | None:
        """Return an error once the engine has stalled, which means that it is silent and idle.

        A slow prefill chunk or a kernel's compilation is silent too, but keeps a core busy. Count
        polls, not wall time, so that a laptop's sleep is not taken for a stall.
        """
        process = psutil.Process(pid)
        poll_seconds = min(self._stall_seconds / 4, 1)
        busy_limit_seconds = self._stall_seconds * BUSY_STALL_FACTOR
        silent_seconds = 0.0  # since its last message
        idle_seconds = 0.0  # since it last used the CPU
        known_cpu_seconds = 0.0
        with suppress(psutil.Error):
            while True:
                await asyncio.sleep(poll_seconds)
                silent_seconds = 0 if self._heard_since_poll else silent_seconds + poll_seconds
                self._heard_since_poll = False
                cpu_seconds = sum(process.cpu_times()[:2])
                if cpu_seconds - known_cpu_seconds > 0.02:
                    idle_seconds = 0
                    known_cpu_seconds = cpu_seconds
                else:
                    idle_seconds += poll_seconds
                # Loading sends nothing, and may wait for a slow disk or for memory.
                idle_limit_seconds = self._stall_seconds if self._loaded else busy_limit_seconds
                is_stuck = min(silent_seconds, idle_seconds) > idle_limit_seconds
                is_spinning = self._loaded and silent_seconds > busy_limit_seconds
                if is_stuck or is_spinning:
                    return EngineDied(f"The engine stalled for {silent_seconds:.0f} s.")
        return None

    def _wait_for_ranks(self, reason: str) -> None:
        """Record which rank is missing, and fail the requests, since it may never come back."""
        if reason and reason != self.missing_rank:
            log.warning("%s", reason)
            self.fail(f"{reason} Send the request again.", "unavailable")
        self.missing_rank = reason

    def _apply(self, update: Update) -> None:
        """Take over an update's statistics, and deliver its outputs."""
        if stats := update.stats:
            counts = self._earlier_stats.counts
            clears = self._earlier_stats.clears
            self.stats = replace(stats, counts=counts + stats.counts, clears=clears + stats.clears)
        self._note_handled(self._num_handled + update.taken)
        for request_id in update.started:
            if request_id in self.inflight:
                self.inflight[request_id].started = True
        for output in update.outputs:
            if entry := self.inflight.get(output.request_id):
                if output.is_last:
                    del self.inflight[output.request_id]
                    self.on_change()
                entry.deliver(output)

    def _send_to_engine(self, entries: Iterable[InflightRequest]) -> None:
        """Send requests, with the choices of each HTTP request together in one message."""
        for _, group in groupby(entries, lambda entry: entry.request.group):
            requests = []
            for entry in group:
                entry.admitted = True
                requests.append(entry.request)
            if self.ready and self.engine_info:
                context = self.engine_info.capacity.max_model_len
                self._send(Submit([_limit_max_tokens(context, request) for request in requests]))

    def _note_handled(self, num_handled: int) -> None:
        self._num_handled = num_handled
        while self._catch_up_callbacks and self._catch_up_callbacks[0][0] <= num_handled:
            self._catch_up_callbacks.popleft()[1]()

    def _send(self, message: Any) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))
            self._num_sent += 1


def _limit_max_tokens(context: int, request: Request) -> Request:
    """Let a request run to the end of the context if its max_tokens would pass it.

    The context is known only once an engine is up, so this cannot be done when it arrives.
    """
    fits = len(request.prompt) + (request.max_tokens or 0) < context
    return request if fits else replace(request, max_tokens=None)
