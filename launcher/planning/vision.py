"""Decide whether a model loads its vision tower, and how large a picture it takes.

Unless the user asks for it, the tower is an offer: where it cannot run or takes too much of the
budget, the model runs without it, and the plan says why.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from launcher.memory.model_spec import ModelSpec
from launcher.memory.vision_spec import VisionSpec
from launcher.planning.derive import refuse
from launcher.planning.memory_estimate import MemoryEstimate
from launcher.planning.optional_parts import why_too_large
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings

DEFAULT_PIXELS = 2**21  # a 1,080p screenshot keeps its size
_FEWEST_PIXELS = 2**18  # the default shrinks no further: a screenshot's text would be lost
_LOWERED = (
    "Images are scaled down to {:,} pixels to leave room for context, so small text in them may be "
    "lost. --max-pixels sets the size."
)


def choose_vision(
    resolved: ResolvedSettings,
    model_spec: ModelSpec,
    estimate_for: Callable[[ModelSpec], MemoryEstimate],
) -> tuple[ResolvedSettings, ModelSpec, list[str]]:
    """Return the settings, the spec with its tower if that is used, and any warning."""
    vision = model_spec.available_vision
    if not (vision or model_spec.vision_off_reason):
        return resolved, model_spec, []
    if not resolved["media.vision"].value:
        return resolved, model_spec.without_vision("media.vision is off"), []
    is_required = resolved.set_by_user("media.vision")
    reason = model_spec.vision_off_reason
    if resolved.settings.cluster.nodes:
        reason = "a cluster cannot run a tower"
    if reason and is_required:
        raise refuse(resolved, "media.vision", f"Vision cannot be on: {reason}.")
    if not reason:
        assert vision
        without = estimate_for(model_spec)
        limits = list(_pixel_limits(resolved, vision))
        # A picture should leave half of the context for text, unless that takes the last pixels.
        max_tokens = without.context_limit // 2
        modest = [limit for limit in limits if vision.layout.max_tokens(limit[0]) <= max_tokens]
        for max_pixels, source in modest or limits[-1:]:
            limited = resolved.derive("media.max_pixels", max_pixels, source)
            with_vision = model_spec.with_vision(replace(vision, max_pixels=max_pixels))
            reason = why_too_large(resolved, "media.vision", estimate_for(with_vision), without)
            if not reason:
                break
        if not reason or is_required:  # a tower that is asked for and too large is a shortfall
            if resolved["media.decode_memory"].value is None:
                size_bytes = estimate_for(with_vision).default_decode_memory
                source = DECLARATIONS["media.decode_memory"].option.unset
                limited = limited.derive("media.decode_memory", size_bytes, source)
            is_lowered = max_pixels < limits[0][0]
            return limited, with_vision, [_LOWERED.format(max_pixels)] if is_lowered else []
    warning = f"Vision is off, so the model sees no images: {reason}."
    resolved = resolved.derive("media.vision", False, reason)
    return resolved, model_spec.without_vision(reason), [warning]


def _pixel_limits(resolved: ResolvedSettings, vision: VisionSpec) -> Iterator[tuple[int, str]]:
    """Yield the values of media.max_pixels to try, largest first, each with its source."""
    layout = vision.layout
    wanted = resolved["media.max_pixels"].value
    if wanted and wanted < layout.min_pixels:
        message = f"This model takes no picture of under {layout.min_pixels:,} pixels."
        raise refuse(resolved, "media.max_pixels", message)
    max_pixels = max(wanted or DEFAULT_PIXELS, layout.min_pixels)
    if max_pixels < layout.max_pixels:
        yield max_pixels, "the default, which holds a 1,080p screenshot"
    else:
        max_pixels = layout.max_pixels
        yield max_pixels, "the model's limit"
    while not wanted and (max_pixels := max_pixels // 2) >= max(_FEWEST_PIXELS, layout.min_pixels):
        yield max_pixels, "lowered to leave room for context"
