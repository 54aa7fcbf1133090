"""What a model's generation_config.json asks of sampling."""

import logging
from collections.abc import Mapping
from typing import Any

_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
_IGNORED = "Warning: %s = %r in generation_config.json is ignored. Use %s."

log = logging.getLogger("launcher")


def sampling_defaults(generation: Mapping[str, Any]) -> dict[str, float]:
    """A value that the sampler cannot take is left out, or it would fail every request."""
    defaults: dict[str, float] = {}
    for key, (least, most) in _RANGES.items():
        value = generation.get(key)
        if isinstance(value, int | float) and least <= value <= most:
            defaults[key] = int(value) if key == "top_k" else value
        elif value is not None:
            log.warning(_IGNORED, key, value, f"a number from {least} to {most}")
    # As in transformers, a model that does not ask for sampling is greedy.
    do_sample = generation.get("do_sample")
    if do_sample not in (True, False, None):
        log.warning(_IGNORED, "do_sample", do_sample, "true or false, without quotes")
    elif do_sample:
        defaults.setdefault("temperature", 1.0)
    elif do_sample is not None:
        defaults["temperature"] = 0.0
    return defaults
