"""An engine process that warms up as on a GPU, and reads what is available from a rank's file."""

import os
from dataclasses import replace
from pathlib import Path

from launcher.engine.entrypoints import worker
from launcher.hardware import machine
from launcher.hardware.gauge import Reading


def _reader(order):
    profile = Path(os.environ["TEST_CLUSTER_PROFILE"])
    file = profile.with_name(f"available-{order.config.settings.cluster.rank}")
    return lambda: Reading(None, int(file.read_text() or 0) if file.exists() else None)


def main(parent):
    machine.BACKENDS["cpu"] = replace(machine.CPU, compiles_kernels=True)
    worker._reader = _reader
    worker.main(parent)
