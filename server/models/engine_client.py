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

from launcher.engine.protocol.messages import Cancel, Start, Stop, Submit, Update, Waiting
from launcher.engine.protocol.request import EngineOutput, Failure, FailureCode, Request
from launcher.engine.protocol.stats import EngineInfo, EngineStats
from launcher.errors import FolderChanged, LaunchError, RankLost, SettingsError
from launcher.ipc.child import LENGTH, Child, frame
from launcher.planning.ledger import OVERHEAD

BACK_OFF_SECONDS = (0.5, 1, 2, 4)  # one more failure in a row ends the server
HEALTHY_SECONDS = 60  # an engine that lasted this long starts the count anew
BUSY_STALL_FACTOR = 40  # a silent engine that still uses the CPU gets this many timeouts

log = logging.getLogger("launcher")


class EngineDied(LaunchError):
    """The engine ended or stalled without giving a reason, so another try may well succeed."""


@dataclass
class InflightRequest:
    request: Request
    deliver: Callable[[EngineOutput], None]
    admitted: bool = False  # False while it waits for its model's turn
    started: bool = False
    arrived: float = field(default_factory=time.monotonic)


class EngineClient:
    def __init__(self, stall_seconds: float) -> None:
        self.inflight: dict[int, InflightRequest] = {}
        self.engine_info: EngineInfo | None = None  # of the latest engine that became ready
        self.stats = EngineStats()
        self.restarts = self.loads = 0
        self.pid: int | None = None
        self.open = True  # whether new requests go to the engine
        self.absent = ""  # in a cluster, which rank it lacks and why
        self.on_ready: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None  # a request has come or gone
        self._stall_seconds = stall_seconds
        self._writer: asyncio.StreamWriter | None = None  # while the engine is ready
        self._loaded = False  # whether the latest engine became ready
        self._earlier = EngineStats()  # the counts of the engines that have ended
        self._heard = False  # since the watch last looked
        self._sent = self._taken = 0  # messages to the engine, and those that it has acted on
        self._catching_up: deque[tuple[int, Callable[[], None]]] = deque()

    @property
    def ready(self) -> bool:
        return self._writer is not None

    @property
    def waiting(self) -> int:
        """The requests in the engine's queue, and those that it has not been sent."""
        unsent = sum(not (self.ready and ticket.admitted) for ticket in self.inflight.values())
        return self.stats.waiting + unsent

    def submit(self, requests: Sequence[Request], deliver: Callable[[EngineOutput], None]) -> None:
        tickets = {request.id: InflightRequest(request, deliver) for request in requests}
        self.inflight |= tickets
        if self.open:
            self._admit(tickets.values())
        self.on_change()

    def reopen(self) -> None:
        self.open = True
        self._admit(ticket for ticket in self.inflight.values() if not ticket.admitted)

    def when_caught_up(self, notify: Callable[[], None]) -> None:
        """Within a long step, the engine still holds what was sent to it and cancelled since."""
        self._catching_up.append((self._sent, notify))
        self._catch_up(self._taken)

    def cancel(self, request_id: int) -> None:
        if ticket := self.inflight.pop(request_id, None):
            if ticket.admitted:
                self._send(Cancel(request_id))
            self.on_change()

    def fail(
        self, message: str, code: FailureCode = "engine_error", *, only_started: bool = False
    ) -> None:
        for number, ticket in list(self.inflight.items()):
            if number in self.inflight and (ticket.started or not only_started):
                self.cancel(number)
                ticket.deliver(EngineOutput(number, failure=Failure(code, message)))

    async def run(self, start: Start) -> None:
        """Runs until it is cancelled, which stops the engine gracefully and waits for its end.

        Raises LaunchError when the engine cannot be started, or cannot be kept up. The first load
        gets one more try if the engine died in it, and none if the engine refused to load.
        """
        failures, has_served = 0, False
        while True:
            began = time.monotonic()
            error = await self._run_engine(start)
            has_served |= self._loaded
            if self._loaded and time.monotonic() - began >= HEALTHY_SECONDS:
                failures = 0
            if self.engine_info:
                start = replace(start, overhead_bytes=self.engine_info.measured.get(OVERHEAD))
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
        environ, self._loaded = start.config.process_environ, False
        with Child("launcher.engine.entrypoints.worker", environ, quiet=False) as child:
            self.pid = child.process.pid
            reader, writer = await asyncio.open_connection(sock=child.socket.dup())
            writer.write(frame(start))
            work = (self._listen(reader, writer), self._watch(child.process.pid))
            tasks = [asyncio.create_task(each) for each in work]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                if self.ready and not start.config.settings.cluster.rank:
                    self._writer = None
                    writer.write(frame(Stop()))
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                raise
            finally:
                self._writer = self.pid = None
                self.stats = self._earlier = EngineStats(
                    counts=self.stats.counts, clears=self.stats.clears
                )
                self._catch_up(self._sent)
                for task in tasks:
                    task.cancel()
                writer.close()
                await asyncio.to_thread(child.close)
        kind, when = (RankLost, f"{self.absent} ") if self.absent else (EngineDied, "")
        return done.pop().result() or kind(f"{when}The engine process ended with {child.ending}.")

    async def _listen(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> LaunchError | None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                message = pickle.loads(await reader.readexactly(size))
                self._heard = True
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
                self.engine_info, self._writer, self._loaded = message, writer, True
                self.loads += 1
                self._admit(ticket for ticket in self.inflight.values() if ticket.admitted)
                self.on_ready()
        return None

    async def _watch(self, pid: int) -> LaunchError | None:
        """A slow chunk or a compiler keeps a core busy. A stalled engine is silent and idle.

        It counts its own looks and reads no clock, so time that we spend suspended is no silence.
        """
        timeout, process = self._stall_seconds, psutil.Process(pid)
        look, patience = min(timeout / 4, 1), timeout * BUSY_STALL_FACTOR
        silent = idle = used = 0.0
        with suppress(psutil.Error):
            while True:
                await asyncio.sleep(look)
                silent, self._heard = 0 if self._heard else silent + look, False
                total = sum(process.cpu_times()[:2])
                idle, used = (0, total) if total - used > 0.02 else (idle + look, used)
                # Loading sends nothing, and may wait for a slow disk or for memory.
                stalled = min(silent, idle) > (timeout if self._loaded else patience)
                if stalled or (self._loaded and silent > patience):
                    return EngineDied(f"The engine stalled for {silent:.0f} s.")
        return None

    def _wait_for_ranks(self, reason: str) -> None:
        """No request waits for them, since that may take any time."""
        if reason and reason != self.absent:
            log.warning("%s", reason)
            self.fail(f"{reason} Send the request again.", "unavailable")
        self.absent = reason

    def _apply(self, update: Update) -> None:
        if stats := update.stats:
            counts, clears = self._earlier.counts, self._earlier.clears
            self.stats = replace(stats, counts=counts + stats.counts, clears=clears + stats.clears)
        self._catch_up(self._taken + update.taken)
        for number in update.started:
            if number in self.inflight:
                self.inflight[number].started = True
        for output in update.outputs:
            if ticket := self.inflight.get(output.request_id):
                if output.is_last:
                    del self.inflight[output.request_id]
                    self.on_change()
                ticket.deliver(output)

    def _admit(self, tickets: Iterable[InflightRequest]) -> None:
        for _, group in groupby(tickets, lambda ticket: ticket.request.group):
            requests = []
            for ticket in group:
                ticket.admitted = True
                requests.append(ticket.request)
            if self.ready and self.engine_info:
                context = self.engine_info.capacity.max_model_len
                self._send(Submit([_within(context, each) for each in requests]))

    def _catch_up(self, taken: int) -> None:
        self._taken = taken
        while self._catching_up and self._catching_up[0][0] <= taken:
            self._catching_up.popleft()[1]()

    def _send(self, message: Any) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))
            self._sent += 1


def _within(context: int, request: Request) -> Request:
    """A client's max_tokens is a ceiling, and the context is known only once an engine is up."""
    fits = len(request.prompt) + (request.max_tokens or 0) < context
    return request if fits else replace(request, max_tokens=None)
