"""What must be in place before MLX is imported. Every entry point calls `prepare_process`."""

import ctypes
import os
import sys
from pathlib import Path

from launcher.engine.protocol.config import EngineConfig
from launcher.errors import LaunchError
from launcher.ipc.heap import return_freed_memory


def prepare_process(config: EngineConfig) -> None:
    wanted = config.mlx_environ
    late = [name for name, value in wanted.items() if os.environ.get(name) != value]
    if late and "mlx.core" in sys.modules and config.hardware.backend.compiles_kernels:
        raise LaunchError(
            f"MLX reads {', '.join(late)} once, and it is imported already. "
            "Start the engine before anything imports mlx."
        )
    os.environ.update(wanted)
    if folder := wanted.get("MLX_PTX_CACHE_DIR"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    if config.settings.fast.openblas:
        # The wheel links the reference BLAS. A library that is loaded first takes its place.
        ctypes.CDLL(config.hardware.openblas, ctypes.RTLD_GLOBAL)
    if config.hardware.backend.mallocs_buffers:
        return_freed_memory()
