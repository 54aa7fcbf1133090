"""Running the engine in a child process, and restarting it when it dies or stalls."""

import asyncio
import logging
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from launcher.engine.children.child import LENGTH, Child, frame
from launcher.engine.protocol.messages import Cancel, Start, Submit, Update
from launcher.engine.protocol.request import Failure, Output, Request
from launcher.engine.protocol.stats import Readback, Stats
from launcher.errors import LaunchError
from launcher.planning.plan import Plan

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
    def __init__(self, plan: Plan) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.readback: Readback | None = None  # of the latest engine that became ready
        self.stats = Stats()
        self.restarts = 0
        self.pid: int | None = None
        self.on_ready: Callable[[], None] = lambda: None
        self._plan = plan
        self._writer: asyncio.StreamWriter | None = None  # while the engine is ready
        self._heard = 0.0

    @property
    def ready(self) -> bool:
        return self._writer is not None

    def submit(self, ticket: Ticket) -> None:
        self.tickets[ticket.request.id] = ticket
        self._send(Submit([ticket.request]))

    def cancel(self, request_id: int) -> None:
        if self.tickets.pop(request_id, None):
            self._send(Cancel(request_id))

    def fail(self, message: str, *, only_started: bool = False) -> None:
        for number, ticket in list(self.tickets.items()):
            if ticket.started or not only_started:
                self.cancel(number)
                ticket.deliver(Output(number, failure=Failure("engine_error", message)))

    async def run(self, folders: list[Path]) -> None:
        """Runs until it is cancelled, or raises LaunchError when the engine cannot be kept up."""
        failures = 0
        while True:
            began = time.monotonic()
            error = await self._run_engine(folders)
            self.stats = Stats(counts=self.stats.counts, clears=self.stats.clears)
            self.fail(f"{error} Send the request again.", only_started=True)
            if self.readback is None:
                raise error
            failures = failures if time.monotonic() - began < HEALTHY_SECONDS else 0
            if failures == len(BACK_OFF_SECONDS):
                raise LaunchError(f"{error} That is {failures + 1} failures in a row; giving up.")
            log.error("%s Restarting in %g s.", error, BACK_OFF_SECONDS[failures])
            await asyncio.sleep(BACK_OFF_SECONDS[failures])
            failures += 1
            self.restarts += 1

    async def _run_engine(self, folders: list[Path]) -> LaunchError:
        child = Child("launcher.engine.children.worker", self._plan.engine_environ, quiet=False)
        process = child.process
        self.pid, self._heard = process.pid, time.monotonic()
        reader, writer = await asyncio.open_connection(sock=child.socket.dup())
        writer.write(frame(Start(self._plan, folders)))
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
        return done.pop().result() or LaunchError(f"The engine process ended with {child.ending}.")

    async def _listen(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> LaunchError | None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                message = pickle.loads(await reader.readexactly(size))
                self._heard = time.monotonic()
                if isinstance(message, LaunchError):
                    return message
                if isinstance(message, Update):
                    self._apply(message)
                    await asyncio.sleep(0)  # readers get a turn, even if updates have piled up
                    continue
                self.readback, self._writer = message, writer
                for ticket in self.tickets.values():
                    self._send(Submit([ticket.request]))
                self.on_ready()
        return None

    async def _watch(self, pid: int) -> LaunchError | None:
        """A slow chunk or a compiler keeps a core busy. A stalled engine is silent and idle."""
        timeout, process = self._plan.settings.server.stall_timeout, psutil.Process(pid)
        worked, used = time.monotonic(), 0.0
        with suppress(psutil.Error):
            while True:
                await asyncio.sleep(min(timeout / 4, 1))
                now, total = time.monotonic(), sum(process.cpu_times()[:2])
                if total - used > 0.02:
                    worked, used = now, total
                # Loading sends nothing, and may wait for a slow disk or for memory.
                idle_limit = timeout * (1 if self.ready else BUSY_STALL_FACTOR)
                silent = now - self._heard
                if min(silent, now - worked) > idle_limit or (
                    self.ready and silent > timeout * BUSY_STALL_FACTOR
                ):
                    return LaunchError(f"The engine stalled for {silent:.0f} s.")
        return None

    def _apply(self, update: Update) -> None:
        self.stats = update.stats or self.stats
        for number in update.started:
            if number in self.tickets:
                self.tickets[number].started = True
        for output in update.outputs:
            if ticket := self.tickets.get(output.request_id):
                if output.is_last:
                    del self.tickets[output.request_id]
                ticket.deliver(output)

    def _send(self, message: Any) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))
