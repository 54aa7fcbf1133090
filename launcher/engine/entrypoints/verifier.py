"""A child that starts the engine of a plan, and reports its errors and its warnings."""

import os

from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    config: EngineConfig = parent.receive()
    prepare_process(config)
    from launcher.engine.core.startup import start_engine
    from launcher.engine.verification.parity import measure_parity

    gauge, folders = make_gauge(config.hardware, this_host({})), fetch_models(config.settings)
    engine, readback = start_engine(config, folders, lambda: gauge([os.getpid()]), use_disk=False)
    parent.send((measure_parity(engine, folders[0]), readback.warnings))
