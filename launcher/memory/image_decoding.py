"""The memory in which pictures are decoded, one at a time, before they reach the engine."""

from typing import NamedTuple

from launcher.memory.image_layouts import ImageLayout
from launcher.memory.vision_spec import VisionSpec
from launcher.settings.sizes import MIB

STRIPS_BYTES = 8 * MIB  # the copies of the few rows that are being converted
# Pillow and its codecs once loaded, the index of the pixel store, and the buffers of downloads.
LIBRARY_BYTES = 24 * MIB
_RESIZED_PIXEL_BYTES = 14  # Pillow's four, three as they are joined and deflated, and the file


def default_decode_memory(left_bytes: int) -> int:
    """Return the default of media.decode_memory, given what the weights and overhead leave."""
    return max(min(left_bytes // 24, 384 * MIB), 96 * MIB)


class DecodeLimits(NamedTuple):
    """The size to which one model's pictures are decoded, and the memory that this may take."""

    layout: ImageLayout
    max_pixels: int
    memory_bytes: int

    @classmethod
    def of(cls, vision: VisionSpec, decode_memory: int) -> "DecodeLimits":
        """Take media.decode_memory, or what the largest resized picture needs if that is more."""
        least_bytes = _RESIZED_PIXEL_BYTES * vision.max_pixels + STRIPS_BYTES
        return cls(vision.layout, vision.max_pixels, max(decode_memory, least_bytes))

    @property
    def file_bytes(self) -> int:
        """The size of the largest file."""
        return self.memory_bytes // 4
