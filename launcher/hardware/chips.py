"""The rated memory bandwidth of each chip, from which decoding speed is estimated."""

import re
from dataclasses import dataclass, replace

from launcher.errors import Problem, SettingsError, did_you_mean
from launcher.hardware.machine import Hardware
from launcher.settings.sizes import GIB

# In GB/s, as their makers state them.
_BANDWIDTHS = {
    "m-series": {
        **{"M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800},
        **{"M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800},
        **{"M3": 100, "M3 Pro": 150, "M3 Max": 400, "M3 Ultra": 819},
        **{"M4": 120, "M4 Pro": 273, "M4 Max": 546},
        **{"M5": 153, "M5 Pro": 307, "M5 Max": 614, "M5 Ultra": 1200},
        "M6": 153,  # the lower of two reported figures
    },
    "gb10": {"GB10": 273},
    "strix-halo": {"Strix Halo": 256},
    "cuda": {
        **{"RTX 3060": 360, "RTX 3060 Ti": 448, "RTX 3070": 448, "RTX 3070 Ti": 608},
        **{"RTX 3080": 760, "RTX 3080 Ti": 912, "RTX 3090": 936, "RTX 3090 Ti": 1008},
        **{"RTX 4060": 272, "RTX 4060 Ti": 288, "RTX 4070": 504, "RTX 4070 Super": 504},
        **{"RTX 4070 Ti": 504, "RTX 4070 Ti Super": 672, "RTX 4080": 717, "RTX 4080 Super": 736},
        **{"RTX 4090": 1008, "RTX 5060": 448, "RTX 5060 Ti": 448, "RTX 5070": 672},
        **{"RTX 5070 Ti": 896, "RTX 5080": 960, "RTX 5090": 1792},
        **{"RTX A5000": 768, "RTX A6000": 768, "RTX 6000 Ada": 960, "RTX PRO 6000": 1792},
        **{"A10": 600, "A10G": 600, "A40": 696, "L4": 300, "L40": 864, "L40S": 864},
        **{"A100": 1555, "A100 80GB": 1935, "A100 SXM4 80GB": 2039},
        **{"H100": 3350, "H100 PCIe": 2000, "H100 NVL": 3900, "H200": 4800},
    },
    "cpu": {},
}
# Some chips have a variant with the same name and another bus, which is known by its GiB of memory.
_VARIANTS = {
    **{("M3 Max", 36): 300, ("M3 Max", 96): 300, ("M4 Max", 36): 410, ("M5 Max", 36): 460},
    **{("RTX 3060", 8): 240, ("RTX 3080", 12): 912},
}
# A device that has one of these words beyond a listed name is another chip.
_OTHER_CHIP_WORDS = {"pro", "max", "ultra", "ti", "super", "laptop", "mig"}
_MAKER_WORDS = {"apple", "nvidia", "geforce", "amd"}


@dataclass(frozen=True)
class Chip:
    name: str | None  # None if only its bandwidth was given
    gb_per_s: float


def chip_of(hardware: Hardware) -> Chip | None:
    """Return the chip that was declared for this machine, or else the one that its name names."""
    declared = hardware.bandwidth
    text = declared if isinstance(declared, str) else hardware.name
    name = _find_name(text, hardware.family)
    if isinstance(declared, float):
        return Chip(name, declared)
    if name is None:
        return None
    variant = (name, round(hardware.device_bytes / GIB))
    return Chip(name, _VARIANTS.get(variant, _BANDWIDTHS[hardware.family][name]))


def is_listed(hardware: Hardware) -> bool:
    return _find_name(hardware.name, hardware.family) is not None


def family_of(name: str) -> str | None:
    """Return the family of hardware that has a chip of this name, if any has."""
    words = _words(name) - _MAKER_WORDS
    return next(
        (family for family, chips in _BANDWIDTHS.items() if words in map(_words, chips)), None
    )


def with_bandwidth(hardware: Hardware, bandwidth: float | str | None, where: str) -> Hardware:
    """Return the machine with a declared bandwidth: GB/s, or the name of a chip of its family."""
    if bandwidth is None:
        return hardware
    if isinstance(bandwidth, str) and (family := family_of(bandwidth)) != hardware.family:
        if family:
            fix = f"Simulate a profile of {family}, or name another chip."
            message = f"{bandwidth!r} is not a chip of {hardware.family}. {fix}"
        else:
            known = [name for names in _BANDWIDTHS.values() for name in names]
            hint = did_you_mean(bandwidth.title(), known)
            message = f"{bandwidth!r} is not a known chip.{hint} A number of GB/s works for any."
        raise SettingsError(Problem(where, "hardware.bandwidth", message))
    return replace(hardware, bandwidth=bandwidth)


def _find_name(text: str, family: str) -> str | None:
    """Return the longest listed name whose words are all in `text`, as in "Apple M4 Max"."""
    words = _words(text)
    names = [name for name in _BANDWIDTHS[family] if _words(name) <= words]
    name = max(names, key=lambda name: len(_words(name)), default=None)
    extra_words = words - _words(name or "") - ({"max"} if "q" in words else set())  # "Max-Q"
    return None if extra_words & _OTHER_CHIP_WORDS else name


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
