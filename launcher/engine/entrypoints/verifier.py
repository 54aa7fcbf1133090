"""A child process that starts an engine, and replies with its numerical errors and warnings."""

import os

from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.ipc.parent import Parent


def main(parent: Parent) -> None:
    """Compare the engine with mlx-lm, for `launch doctor --verify`."""
    config: EngineConfig = parent.receive()
    prepare_process(config)
    from launcher.engine.core.startup import start_engine
    from launcher.engine.verification.parity import measure_parity

    gauge = make_gauge(config.hardware, this_host({}))
    folders = fetch_models(config.settings)
    engine, engine_info = start_engine(
        config, folders, lambda: gauge([os.getpid()]), use_disk=False
    )
    parent.send((measure_parity(engine, folders[0]), engine_info.warnings))
