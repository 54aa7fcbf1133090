"""An engine process that warms up as on a GPU, and reads its available memory from a file."""

import os
from dataclasses import replace
from pathlib import Path

from launcher.engine.entrypoints import worker
from launcher.hardware import machine
from launcher.hardware.gauge import Reading


def _memory_reader(start):
    profile = Path(os.environ["TEST_CLUSTER_PROFILE"])
    file = profile.with_name(f"available-{start.config.settings.cluster.rank}")
    return lambda: Reading(None, int(file.read_text() or 0) if file.exists() else None)


def main(parent):
    machine.BACKENDS["cpu"] = replace(machine.CPU, compiles_kernels=True)
    worker._memory_reader = _memory_reader
    worker.main(parent)
