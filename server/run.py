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
from launcher.hardware import kernel_build
from launcher.instances import hold_budget
from launcher.ipc.heap import return_freed_memory
from launcher.planning.plan import Plan
from launcher.settings.schema import UNGUARDED
from server.app import create_app
from server.http.connections import Connection
from server.service import Service

BACKLOG = 4096
_OPEN_FILES = 10_240
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is reset
_LAST_WRITE_SECONDS = 2  # for the errors that end unfinished requests

log = logging.getLogger("launcher")


class _Server(uvicorn.Server):
    """uvicorn's server without its signal handlers, since `_on_signals` drains first."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def serve(plan: Plan) -> None:
    """Serve the plan until a signal ends the server, or until no model can be served."""
    plan.check_runs()
    return_freed_memory()
    with bind(plan) as listener, hold_budget(plan, listener.getsockname()[1]):
        _raise_open_file_limit()
        _build_cpu_kernels(plan)
        asyncio.run(_run(plan, listener))


def _build_cpu_kernels(plan: Plan) -> None:
    """Run the compiler, if it is due, while no tokenizer or engine holds any of the budget."""
    if any(engine_plan.settings.fast.cpu_kernels for engine_plan in plan.engine_plans):
        try:
            kernel_build.build_primitive()
            kernel_build.build_kernels()
        except (OSError, RuntimeError) as error:  # each engine then turns the kernels off
            log.warning("The CPU kernels cannot be built: %s.", error)


def _raise_open_file_limit() -> None:
    """Allow a descriptor for every connection. macOS starts a process with only 256."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = min(hard_limit, _OPEN_FILES) if hard_limit > 0 else _OPEN_FILES
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


async def _run(plan: Plan, listener: socket.socket) -> None:
    service = Service(plan)
    settings = plan.settings.server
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
    server = _Server(config)
    stop = asyncio.Event()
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
    """Wait for the signal to stop, and then up to `seconds` for accepted requests to finish."""
    await stop.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while server.server_state.tasks:
                await asyncio.sleep(0.05)


def _on_signals(service: Service, stop: asyncio.Event) -> None:
    """Start draining at the first SIGINT or SIGTERM, and exit at the second."""

    def handle(signal_number: int) -> None:
        if stop.is_set():
            os._exit(128 + signal_number)  # the engine ends when its socket closes
        log.info("Finishing the accepted requests. Signal again to stop at once.")
        service.draining = True
        stop.set()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, handle, signal_number)


def check_guarded(plan: Plan) -> None:
    """Raise if other machines could reach the server without a key."""
    settings = plan.settings.server
    if settings.is_unguarded:
        message = f"{settings.host} {UNGUARDED}"
        raise SettingsError(Problem(plan.merged["server.host"].where, "server.host", message))


def bind(plan: Plan) -> socket.socket:
    """Open the listening socket before any model loads, so that a busy port fails at once."""
    check_guarded(plan)
    settings = plan.settings.server
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=BACKLOG
        )
    except OSError as error:
        is_in_use = error.errno == errno.EADDRINUSE
        cause = (
            "the port is already in use" if is_in_use else str(error.strerror).partition(" (")[0]
        )
        fix = "Choose another with --port" if is_in_use else "Check --host and --port"
        raise LaunchError(
            f"Cannot listen on {settings.host}:{settings.port}: {cause}. {fix}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
