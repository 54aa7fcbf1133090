"""Estimate how fast one request decodes, before the model is even downloaded.

A token takes the time to read the active weights and the KV cache at some share of the rated
bandwidth, plus a fixed time for each layer. docs/speed-estimate.md has the measurements that the
constants were fitted to, and how they did on others that were held out.
"""

from dataclasses import dataclass, replace

from launcher.hardware.chips import Chip, chip_of
from launcher.planning.memory_estimate import MemoryEstimate

CONTEXT = 512  # the length of the prompt that the estimate is for, as in most measurements


@dataclass(frozen=True)
class Speed:
    """An estimate of decoding speed. The field names are JSON keys."""

    decode_tokens_per_s: float
    range: list[float]  # its low and its high end
    basis: str
    context: int
    chip: str | None
    bandwidth_gb_per_s: float  # rated, or on a CPU what its threads are taken to read
    bytes_per_token: int


@dataclass(frozen=True)
class _Constants:
    """What was fitted for one kind of machine."""

    bandwidth_share: float
    layer_microseconds: float
    expert_layer_microseconds: float  # added for each layer that has experts
    source: str
    spread: float = 0.25  # the range reaches this share of the estimate to either side


_MACS = "published measurements of MLX on Macs"
_ULTRA_SHARE = 0.75  # an Ultra is two dies, and gets less of its rated bandwidth than one does
_M1_M2 = _Constants(0.92, 115, 173, _MACS)
_M3_M4 = _Constants(0.92, 77, 31, _MACS)
_M5 = _Constants(0.92, 41, 26, _MACS)
_MAC_GENERATIONS = {"M1": _M1_M2, "M2": _M1_M2, "M3": _M3_M4, "M4": _M3_M4}
_GB10 = _Constants(0.82, 40, 44, "mlxcel's published measurements on a GB10")
_STRIX_HALO = _Constants(0.78, 74, 83, "mlxcel's published measurements with its own ROCm kernels")
_CUDA = _Constants(0.60, 0, 31, "our kernels on an H100 and an H200", spread=0.4)
# Without a replayed graph, Python submits every operation, and the GPU waits for it.
_CUDA_EAGER = _Constants(0.60, 310, 1200, "two runs on an H200 without compiled decode", spread=0.5)

# On a CPU, the limit is what the cores can read, and only with many of them the memory's bandwidth.
_CPU = _Constants(1, 100, 0, "our runs on two cores of one Xeon", spread=0.5)
_CORE_GB_PER_S = 5.5  # with the CPU kernels
_OPENBLAS_GB_PER_S = 6  # without them, for float32 weights
_STOCK_GB_PER_S = 0.6  # MLX's own loops, which use one core
# These three are assumptions, and were not measured.
_CPU_BANDWIDTH_SHARE = 0.7
_TYPICAL_MEMORY_GB_PER_S = 80  # two channels of DDR5
_TYPICAL_CORES = 8  # for a simulated machine


def estimate_speed(estimate: MemoryEstimate) -> Speed | None:
    """Return the speed of one request without speculation, or None if the chip is unknown.

    There is also none for a part of a cluster, an embedding model, or a model that has only rough
    sizes.
    """
    model_spec = estimate.model_spec
    chip = chip_of(estimate.hardware)
    if estimate.settings.cluster.nodes or not model_spec.active_bytes:
        return None
    if estimate.hardware.backend.name == "cpu":
        constants = _CPU
        gb_per_s, limit = _cpu_read_rate(estimate, chip)
    elif chip:
        constants = _constants_for(estimate, chip)
        gb_per_s = chip.gb_per_s
        limit = _describe_share(constants.bandwidth_share, chip)
    else:
        return None
    context = min(CONTEXT, estimate.context_limit)
    token_bytes = model_spec.active_bytes + model_spec.cache_bytes(context, 1)
    layers_microseconds = (
        model_spec.num_layers * constants.layer_microseconds
        + model_spec.num_expert_layers * constants.expert_layer_microseconds
    )
    read_seconds = token_bytes / (constants.bandwidth_share * gb_per_s * 1e9)
    rate = 1 / (read_seconds + layers_microseconds / 1e6)
    basis = (
        f"a token reads {token_bytes / 1e9:.3g} GB at {limit}, and its layers add "
        f"{layers_microseconds / 1000:.1f} ms; fitted to {constants.source}"
    )
    ends = [_round(rate * (1 + sign * constants.spread)) for sign in (-1, 1)]
    chip_name = chip.name if chip else None
    return Speed(_round(rate), ends, basis, context, chip_name, gb_per_s, token_bytes)


def _cpu_read_rate(estimate: MemoryEstimate, chip: Chip | None) -> tuple[float, str]:
    """Return the GB/s at which a CPU reads this model's weights, and a phrase for its limit."""
    fast = estimate.settings.fast
    model_spec = estimate.model_spec
    if not fast.cpu_kernels:
        is_blas = fast.openblas and model_spec.dtype == "float32" and not model_spec.quantized
        gb_per_s = _OPENBLAS_GB_PER_S if is_blas else _STOCK_GB_PER_S
        return gb_per_s, f"{gb_per_s:g} GB/s, without the CPU kernels"
    num_threads = fast.cpu_threads or _TYPICAL_CORES
    num_cores = min(num_threads, estimate.hardware.cpu_cores or num_threads)
    memory = chip or Chip(None, _TYPICAL_MEMORY_GB_PER_S)
    memory_gb_per_s = _CPU_BANDWIDTH_SHARE * memory.gb_per_s
    if num_cores * _CORE_GB_PER_S <= memory_gb_per_s:
        cores = "1 core" if num_cores == 1 else f"each of {num_cores} cores"
        return num_cores * _CORE_GB_PER_S, f"{_CORE_GB_PER_S:g} GB/s on {cores}"
    assumed = "" if chip else " (assumed: --chip gives yours)"
    return memory_gb_per_s, _describe_share(_CPU_BANDWIDTH_SHARE, memory) + assumed


def _describe_share(share: float, chip: Chip) -> str:
    whose = f"the {chip.name}'s " if chip.name else ""
    return f"{share:.0%} of {whose}{chip.gb_per_s:,g} GB/s"


def _constants_for(estimate: MemoryEstimate, chip: Chip) -> _Constants:
    family = estimate.hardware.family
    if family == "m-series":
        generation, _, size = (chip.name or "").partition(" ")
        constants = _MAC_GENERATIONS.get(generation, _M5)
        return replace(constants, bandwidth_share=_ULTRA_SHARE) if size == "Ultra" else constants
    if family == "strix-halo":
        return _STRIX_HALO
    has_all_kernels = all(cache.has_kernel for cache in estimate.model_spec.caches)
    if not (estimate.settings.fast.compiled_decode and has_all_kernels):
        return _CUDA_EAGER
    return _GB10 if family == "gb10" else _CUDA


def _round(rate: float) -> float:
    """Round to two significant digits, which is all that an estimate is good for."""
    return float(f"{rate:.2g}")
