"""Load a model again without any fast path that fails its start-up check."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

from launcher.engine.backends.kernel_check import cpu_kernels
from launcher.engine.backends.kernel_check.error_report import FastPathFailed, attribute_failure
from launcher.engine.backends.registry import load_cpu_kernels
from launcher.engine.core.allocator import Allocator
from launcher.engine.model.one_bit import convert_one_bit_on_cpu
from launcher.engine.protocol.config import EngineConfig
from launcher.hardware import kernel_build

_TURNED_OFF = "{key} is turned off: at start-up, {cause}. Please report this."

Loaded = TypeVar("Loaded")

log = logging.getLogger("launcher")


def load_checked(
    config: EngineConfig, allocator: Allocator, load: Callable[[EngineConfig], Loaded]
) -> tuple[EngineConfig, Loaded, tuple[str, ...]]:
    """Call `load` until it raises no FastPathFailed, turning off each fast path that it names.

    Return the config without those fast paths, what was loaded, and a warning for each.
    """
    convert_one_bit_on_cpu()
    warnings: list[str] = []
    while True:
        try:
            # The compiler has ended before the weights take their memory.
            with attribute_failure(cpu_kernels.BUILD):
                _check_may_compile(config)
                load_cpu_kernels(config.settings.fast)
            return config, load(config), tuple(warnings)
        except FastPathFailed as failure:
            warnings.append(_TURNED_OFF.format(key=failure.key, cause=failure.cause))
            config = config.without_fast_path(failure.key, "it failed the comparison at start-up")
        log.warning("%s", warnings[-1])
        # A backend modifies a model irreversibly, so free the model before it is loaded again.
        gc.collect()
        allocator.clear("memory")


def _check_may_compile(config: EngineConfig) -> None:
    """Raise if one of several models would run the compiler, for which its share has no room."""
    has_share = not (config.estimate.with_server or config.parallel)
    if has_share and config.settings.fast.cpu_kernels and not kernel_build.is_built():
        raise RuntimeError("the build that the server makes when it starts is missing")
