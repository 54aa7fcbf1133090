"""`launch` on a rank above 0, which serves no HTTP and only keeps the rank's engine running."""

import asyncio
import logging
import signal
from contextlib import suppress

from launcher.checkpoint import fetch_models
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.messages import Start
from launcher.instances import hold_budget
from launcher.ipc.heap import trim_heap
from launcher.planning.plan import Plan
from server.models.engine_client import EngineClient

log = logging.getLogger("launcher")


def follow(plan: Plan) -> None:
    """Run this rank's engine until a signal ends it."""
    plan.check_runs()
    with hold_budget(plan), suppress(asyncio.CancelledError):
        folders = fetch_models(plan.settings, plan.fit.model_spec.files)
        start = Start(EngineConfig.from_plan(plan), folders, None)
        trim_heap()
        asyncio.run(_supervise(start))


async def _supervise(start: Start) -> None:
    settings = start.config.settings
    engine_client = EngineClient(settings.server.stall_timeout)
    engine_client.on_ready = lambda: log.info("Rank %d is ready.", settings.cluster.rank)
    task = asyncio.create_task(engine_client.run(start))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    await task
