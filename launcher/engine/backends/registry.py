"""The backends that a plan turns on, in the order in which they are asked."""

import math

from launcher.engine.backends.cuda.backend import CudaBackend
from launcher.engine.backends.portable.backend import PortableBackend
from launcher.engine.model.backend import Backend
from launcher.settings.schema import FastPathSettings


def backends_for(fast: FastPathSettings, scratch_bytes: float = math.inf) -> list[Backend]:
    portable = PortableBackend(fast, scratch_bytes)
    if fast.linear_kernels or fast.paged_attention:
        return [CudaBackend(fast), portable]
    return [portable]
