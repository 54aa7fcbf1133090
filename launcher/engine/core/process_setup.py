"""Set up a process before MLX is imported. Everything that starts an engine calls this first."""

import ctypes
import os
import sys
from pathlib import Path

from launcher.engine.protocol.config import EngineConfig
from launcher.errors import LaunchError
from launcher.ipc.heap import return_freed_memory


def prepare_process(config: EngineConfig) -> None:
    """Set MLX's variables, preload OpenBLAS, and make malloc return freed memory."""
    unapplied = [
        name for name, value in config.mlx_environ.items() if os.environ.get(name) != value
    ]
    if unapplied and "mlx.core" in sys.modules and config.hardware.backend.compiles_kernels:
        raise LaunchError(
            f"MLX reads {', '.join(unapplied)} once, and it is imported already. "
            "Start the engine before anything imports mlx."
        )
    os.environ.update(config.mlx_environ)
    if folder := config.mlx_environ.get("MLX_PTX_CACHE_DIR"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    if config.settings.fast.openblas:
        # MLX's wheel links the reference BLAS. A library that is loaded first takes its place.
        ctypes.CDLL(config.hardware.openblas, ctypes.RTLD_GLOBAL)
    if config.hardware.backend.mallocs_buffers:
        return_freed_memory()
