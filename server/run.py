"""The server's life: bind, load, serve, drain."""

import asyncio
import errno
import logging
import os
import resource
import signal
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import uvicorn

from launcher.errors import LaunchError, Problem, SettingsError
from launcher.instances import hold_budget
from launcher.ipc.heap import return_freed_memory
from launcher.planning.plan import Plan
from launcher.settings.schema import UNGUARDED
from server.app import create_app
from server.http.connections import Connection
from server.service import Service

BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is reset
_LAST_WRITE_SECONDS = 2  # for the errors that end unfinished requests

log = logging.getLogger("launcher")


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def serve(plan: Plan) -> None:
    plan.check_runs()
    return_freed_memory()
    with _bind(plan) as listener, hold_budget(plan, listener.getsockname()[1]):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS starts with 256, and each client takes one
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(most, 10240) if most > 0 else 10240, most)
            )
        asyncio.run(_run(plan, listener))


async def _run(plan: Plan, listener: socket.socket) -> None:
    service, settings = Service(plan), plan.settings.server
    config = uvicorn.Config(
        create_app(service, plan),
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITE_SECONDS + 2,
    )
    server, stop = _Server(config), asyncio.Event()
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _on_signals(service, stop)
    connect = partial(
        Connection,
        service.connection_limiter,
        config=config,
        server_state=server.server_state,
        app_state={},
    )
    # uvicorn gets no socket: it keeps the Date header current, and closes connections at the end.
    housekeeping = asyncio.create_task(server.serve([]))
    tasks = [
        asyncio.create_task(service.connection_limiter.admit(listener, connect)),
        asyncio.create_task(service.models.run(lambda: log.info("Ready at %s/v1", url))),
        asyncio.create_task(_drain(server, stop, settings.drain_timeout)),
    ]
    try:
        done, _ = await asyncio.wait([housekeeping, *tasks], return_when="FIRST_COMPLETED")
        done.pop().result()
    finally:
        service.draining = True
        for model in service.models:
            model.engine_client.fail("The server is stopping.")
        for task in tasks:
            task.cancel()
        server.should_exit = True
        asyncio.get_running_loop().call_later(
            _LAST_WRITE_SECONDS, service.connection_limiter.drop_all
        )
        await asyncio.gather(housekeeping, *tasks, return_exceptions=True)


async def _drain(server: uvicorn.Server, stop: asyncio.Event, seconds: float) -> None:
    await stop.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while server.server_state.tasks:
                await asyncio.sleep(0.05)


def _on_signals(service: Service, stop: asyncio.Event) -> None:
    def handle(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)  # the engine ends when its socket closes
        log.info("Finishing the accepted requests. Signal again to stop at once.")
        service.draining = True
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, handle, number)


def _bind(plan: Plan) -> socket.socket:
    settings = plan.settings.server
    if settings.is_unguarded:
        message = f"{settings.host} {UNGUARDED}"
        raise SettingsError(Problem(plan.merged["server.host"].where, "server.host", message))
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=BACKLOG
        )
    except OSError as error:
        busy = error.errno == errno.EADDRINUSE
        cause = "the port is already in use" if busy else str(error.strerror).partition(" (")[0]
        fix = "Choose another with --port" if busy else "Check --host and --port"
        raise LaunchError(
            f"Cannot listen on {settings.host}:{settings.port}: {cause}. {fix}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
