"""Default sampling parameters, from a model's generation_config.json."""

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


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    """Return the sampling parameters that generation_config.json sets.

    An invalid value is left out with a warning. Otherwise it would fail every request.
    """
    defaults: dict[str, float] = {}
    for key, (minimum, maximum) in _RANGES.items():
        value = generation_config.get(key)
        if isinstance(value, int | float) and minimum <= value <= maximum:
            defaults[key] = int(value) if key == "top_k" else value
        elif value is not None:
            log.warning(_IGNORED, key, value, f"a number from {minimum} to {maximum}")
    # As in transformers, a model that does not ask for sampling is greedy.
    do_sample = generation_config.get("do_sample")
    if do_sample not in (True, False, None):
        log.warning(_IGNORED, "do_sample", do_sample, "true or false, without quotes")
    elif do_sample:
        defaults.setdefault("temperature", 1.0)
    elif do_sample is not None:
        defaults["temperature"] = 0.0
    return defaults
