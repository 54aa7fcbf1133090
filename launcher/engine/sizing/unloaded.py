"""Size the parts of a checkpoint that this engine does not load, but another engine might."""

import re
from collections import Counter
from typing import Any

from launcher.engine.sizing.config import lookup
from launcher.memory.model_spec import MTP_PART, TOWER_PARTS, UnloadedPart

VISION, PROJECTOR = TOWER_PARTS
AUDIO = "audio encoder"

_PATTERNS = {
    PROJECTOR: r"projector|merger|embed_vision|embed_audio|(^|\.)mlp1\.",
    VISION: r"vision|visual",
    AUDIO: r"audio|sound|speech",
    MTP_PART: r"(^|\.)mtp|nextn",
}


def from_tensors(sizes: dict[str, int], config: dict[str, Any]) -> tuple[UnloadedPart, ...]:
    """Sum the bytes of each unloaded part, which is recognised by its tensors' names."""
    num_layers = lookup(config, "num_hidden_layers")
    totals: Counter[str] = Counter()
    for key, size_bytes in sizes.items():
        part = next((part for part, rule in _PATTERNS.items() if re.search(rule, key)), None)
        index = re.search(r"layers\.(\d+)\.", key)
        if part is None and index and num_layers and int(index[1]) >= num_layers:
            part = MTP_PART  # stored as further decoder layers
        if part:
            totals[part] += size_bytes
    return tuple(
        UnloadedPart(name, size_bytes, "checkpoint headers") for name, size_bytes in totals.items()
    )


def from_config(config: dict[str, Any], layer_bytes: int) -> tuple[UnloadedPart, ...]:
    """Estimate each unloaded part from config.json, assuming 16-bit weights in the encoders."""
    text_width = lookup(config, "hidden_size") or 0
    totals: Counter[str] = Counter()
    names = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    totals[MTP_PART] = (lookup(config, *names) or 0) * layer_bytes
    for part, key in ((VISION, "vision_config"), (AUDIO, "audio_config")):
        tower = config.get(key) or {}
        width = lookup(tower, "embed_dim", "hidden_size", "d_model") or 0
        depth = lookup(tower, "depth", "num_hidden_layers", "encoder_layers") or 0
        inner = lookup(tower, "intermediate_size", "encoder_ffn_dim") or 4 * width
        merged = width * (lookup(tower, "spatial_merge_size") or 1) ** 2
        totals[part] = 2 * depth * width * (4 * width + 2 * inner)
        totals[PROJECTOR] += 2 * merged * (merged + text_width)
    return tuple(
        UnloadedPart(part, size_bytes, "rough estimate from config.json")
        for part, size_bytes in totals.items()
        if size_bytes
    )
