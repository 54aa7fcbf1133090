"""Decide whether the CPU kernels run and on how many threads, and what is needed without them."""

from launcher.hardware.kernel_build import BUILD_BYTES
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec
from launcher.planning.memory_estimate import ENGINE_PROCESS_BYTES, LISTENER_BYTES
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import Settings
from launcher.settings.sizes import format_size

# The compiler runs before any weights load, so only our own processes are beside it.
MIN_BUILD_BUDGET = BUILD_BYTES + LISTENER_BYTES + ENGINE_PROCESS_BYTES

_WITHOUT = "Without them a model runs many times slower."


def for_machine(
    resolved: ResolvedSettings, hardware: Hardware, budget_bytes: int
) -> tuple[ResolvedSettings, list[str]]:
    """Derive fast.cpu_kernels and fast.cpu_threads. Return the settings, with warnings."""
    warnings = []
    is_wanted = resolved["fast.cpu_kernels"].value is not False
    if is_wanted and not (hardware.compiler or hardware.simulated):
        resolved = resolved.derive("fast.cpu_kernels", False, "needs g++, on Linux")
        if hardware.compiler_problem:
            warnings.append(f"{hardware.compiler_problem} {_WITHOUT}")
    elif is_wanted and hardware.needs_kernel_build and budget_bytes < MIN_BUILD_BUDGET:
        reason = f"compiling them needs a budget of {format_size(MIN_BUILD_BUDGET)}"
        resolved = resolved.derive("fast.cpu_kernels", False, reason)
        fix = "Start once with that much, and any budget can use them afterwards."
        warnings.append(f"The CPU kernels are off: {reason}. {fix} {_WITHOUT}")
    elif is_wanted:
        reason = "if g++ is installed" if hardware.simulated else f"{hardware.compiler} builds them"
        resolved = resolved.derive("fast.cpu_kernels", True, reason)
    num_threads = resolved["fast.cpu_threads"].value
    if not resolved["fast.cpu_kernels"].value:
        resolved = resolved.derive("fast.cpu_threads", None, "needs fast.cpu_kernels")
    elif num_threads is None:
        reason = "one for each physical core that may be used"
        resolved = resolved.derive("fast.cpu_threads", hardware.cpu_cores, reason)
    return resolved, warnings


def may_widen(hardware: Hardware, settings: Settings) -> bool:
    """Return whether MLX's own CPU matmuls run, which are fast, or possible, only in float32."""
    return hardware.backend.needs_float32_experts and not settings.fast.cpu_kernels


def needs_float32(model_spec: ModelSpec, hardware: Hardware, settings: Settings) -> bool:
    """Return whether the model has unquantized experts that can run in no other dtype."""
    return model_spec.float_experts and may_widen(hardware, settings)
