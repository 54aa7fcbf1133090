"""What must be in place before MLX is imported. Every entry point calls `prepare_process`."""

import ctypes
import os
import sys
from pathlib import Path

from launcher.errors import LaunchError
from launcher.ipc.heap import return_freed_memory
from launcher.planning.plan import Plan


def prepare_process(plan: Plan) -> None:
    wanted = {name: origin.value for name, origin in plan.environment.items()}
    late = [name for name, value in wanted.items() if os.environ.get(name) != value]
    if late and "mlx.core" in sys.modules and plan.hardware.backend.compiles_kernels:
        raise LaunchError(
            f"MLX reads {', '.join(late)} once, and it is imported already. "
            "Start the engine before anything imports mlx."
        )
    os.environ.update(wanted)
    if folder := wanted.get("MLX_PTX_CACHE_DIR"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    if plan.settings.fast.openblas:
        # The wheel links the reference BLAS. A library that is loaded first takes its place.
        ctypes.CDLL(plan.hardware.openblas, ctypes.RTLD_GLOBAL)
    if plan.hardware.backend.mallocs_buffers:
        return_freed_memory()
