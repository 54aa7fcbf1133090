"""Running the engine in a child process, and restarting it when it dies or stalls."""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import psutil

from launcher.engine.children.child import LENGTH, Child, frame
from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.messages import Cancel, Start, Submit, Update
from launcher.engine.protocol.request import Failure, Output, Request
from launcher.engine.protocol.stats import Readback, Stats
from launcher.errors import LaunchError
from launcher.planning.ledger import OVERHEAD

BACK_OFF_SECONDS = (0.5, 1, 2, 4)  # one more failure in a row ends the server
HEALTHY_SECONDS = 60  # an engine that lasted this long starts the count anew
BUSY_STALL_FACTOR = 40  # a silent engine that still uses the CPU gets this many timeouts

log = logging.getLogger("launcher")


@dataclass
class Ticket:
    request: Request
    deliver: Callable[[Output], None]
    started: bool = False


class Supervisor:
    def __init__(self, stall_seconds: float) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.readback: Readback | None = None  # of the latest engine that became ready
        self.stats = Stats()
        self.restarts = 0
        self.pid: int | None = None
        self.on_ready: Callable[[], None] = lambda: None
        self._stall_seconds = stall_seconds
        self._writer: asyncio.StreamWriter | None = None  # while the engine is ready
        self._heard = False  # since the watch last looked
        self._sent = self._taken = 0  # messages to the engine, and those that it has acted on
        self._catching_up: deque[tuple[int, Callable[[], None]]] = deque()

    @property
    def ready(self) -> bool:
        return self._writer is not None

    @property
    def room(self) -> Room:
        assert self.readback
        return self.readback.room

    def submit(self, requests: Sequence[Request], deliver: Callable[[Output], None]) -> None:
        self.tickets |= {request.id: Ticket(request, deliver) for request in requests}
        self._send(Submit(requests))

    def when_caught_up(self, notify: Callable[[], None]) -> None:
        """Within a long step, the engine still holds what was sent to it and cancelled since."""
        self._catching_up.append((self._sent, notify))
        self._catch_up(self._taken)

    def cancel(self, request_id: int) -> None:
        if self.tickets.pop(request_id, None):
            self._send(Cancel(request_id))

    def fail(self, message: str, *, only_started: bool = False) -> None:
        for number, ticket in list(self.tickets.items()):
            if number in self.tickets and (ticket.started or not only_started):
                self.cancel(number)
                ticket.deliver(Output(number, failure=Failure("engine_error", message)))

    async def run(self, start: Start) -> None:
        """Runs until it is cancelled, or raises LaunchError when the engine cannot be kept up."""
        failures = 0
        while True:
            began = time.monotonic()
            error = await self._run_engine(start)
            self.stats = Stats(counts=self.stats.counts, clears=self.stats.clears)
            self.fail(f"{error} Send the request again.", only_started=True)
            if self.readback is None:
                raise error
            start = replace(start, overhead_bytes=self.readback.measured.get(OVERHEAD))
            failures = failures if time.monotonic() - began < HEALTHY_SECONDS else 0
            if failures == len(BACK_OFF_SECONDS):
                raise LaunchError(f"{error} That is {failures + 1} failures in a row; giving up.")
            log.error("%s Restarting in %g s.", error, BACK_OFF_SECONDS[failures])
            await asyncio.sleep(BACK_OFF_SECONDS[failures])
            failures += 1
            self.restarts += 1

    async def _run_engine(self, start: Start) -> LaunchError:
        child = Child("launcher.engine.children.worker", start.plan.engine_environ, quiet=False)
        process = child.process
        self.pid = process.pid
        reader, writer = await asyncio.open_connection(sock=child.socket.dup())
        writer.write(frame(start))
        tasks = [
            asyncio.create_task(c) for c in (self._listen(reader, writer), self._watch(process.pid))
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._writer = self.pid = None
            for task in tasks:
                task.cancel()
            writer.close()
            await asyncio.to_thread(child.close)
            self._catch_up(self._sent)
        return done.pop().result() or LaunchError(f"The engine process ended with {child.ending}.")

    async def _listen(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> LaunchError | None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                message = pickle.loads(await reader.readexactly(size))
                self._heard = True
                if isinstance(message, LaunchError):
                    return message
                if isinstance(message, Update):
                    self._apply(message)
                    await asyncio.sleep(0)  # readers get a turn, even if updates have piled up
                    continue
                self.readback, self._writer = message, writer
                queued = (ticket.request for ticket in self.tickets.values())
                for _, requests in groupby(queued, lambda request: request.group):
                    self._send(Submit(list(requests)))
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
                stalled = min(silent, idle) > (timeout if self.ready else patience)
                if stalled or (self.ready and silent > patience):
                    return LaunchError(f"The engine stalled for {silent:.0f} s.")
        return None

    def _apply(self, update: Update) -> None:
        self.stats = update.stats or self.stats
        self._catch_up(self._taken + update.taken)
        for number in update.started:
            if number in self.tickets:
                self.tickets[number].started = True
        for output in update.outputs:
            if ticket := self.tickets.get(output.request_id):
                if output.is_last:
                    del self.tickets[output.request_id]
                ticket.deliver(output)

    def _catch_up(self, taken: int) -> None:
        self._taken = taken
        while self._catching_up and self._catching_up[0][0] <= taken:
            self._catching_up.popleft()[1]()

    def _send(self, message: Any) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))
            self._sent += 1
