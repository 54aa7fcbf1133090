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
    bandwidth_gb_per_s: float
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


def estimate_speed(estimate: MemoryEstimate) -> Speed | None:
    """Return the speed of one request without speculation, or None if the chip is unknown.

    There is also none for a part of a cluster, or for a model that could not be sized.
    """
    model_spec = estimate.model_spec
    chip = chip_of(estimate.hardware)
    if (
        chip is None
        or estimate.hardware.backend.name == "cpu"
        or estimate.settings.cluster.nodes
        or not model_spec.active_bytes
    ):
        return None
    constants = _constants_for(estimate, chip)
    context = min(CONTEXT, estimate.context_limit)
    token_bytes = model_spec.active_bytes + model_spec.cache_bytes(context, 1)
    layers_microseconds = (
        model_spec.num_layers * constants.layer_microseconds
        + model_spec.num_expert_layers * constants.expert_layer_microseconds
    )
    read_seconds = token_bytes / (constants.bandwidth_share * chip.gb_per_s * 1e9)
    rate = 1 / (read_seconds + layers_microseconds / 1e6)
    whose = f"the {chip.name}'s " if chip.name else ""
    basis = (
        f"a token reads {token_bytes / 1e9:.3g} GB at {constants.bandwidth_share:.0%} of "
        f"{whose}{chip.gb_per_s:,g} GB/s, and its layers add {layers_microseconds / 1000:.1f} ms; "
        f"fitted to {constants.source}"
    )
    low, high = (_round(rate * (1 + sign * constants.spread)) for sign in (-1, 1))
    return Speed(_round(rate), [low, high], basis, context, chip.name, chip.gb_per_s, token_bytes)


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
