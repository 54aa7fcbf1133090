"""The parts of a checkpoint that our engine leaves on disk, for people who plan for another."""

import re
from collections import Counter
from typing import Any

from launcher.engine.sizing.config import lookup
from launcher.memory.model_spec import UnloadedPart

MTP, VISION, AUDIO = "multi-token prediction", "vision encoder", "audio encoder"
PROJECTOR = "projectors"

_PATTERNS = {
    PROJECTOR: r"projector|merger|embed_vision|embed_audio|(^|\.)mlp1\.",
    VISION: r"vision|visual",
    AUDIO: r"audio|sound|speech",
    MTP: r"(^|\.)mtp|nextn",
}


def from_tensors(sizes: dict[str, int], config: dict[str, Any]) -> tuple[UnloadedPart, ...]:
    layers = lookup(config, "num_hidden_layers")
    totals: Counter[str] = Counter()
    for key, size in sizes.items():
        part = next((part for part, rule in _PATTERNS.items() if re.search(rule, key)), None)
        index = re.search(r"layers\.(\d+)\.", key)
        if part is None and index and layers and int(index[1]) >= layers:
            part = MTP  # stored as further decoder layers
        if part:
            totals[part] += size
    return tuple(UnloadedPart(name, size, "checkpoint headers") for name, size in totals.items())


def from_config(config: dict[str, Any], layer_bytes: int) -> tuple[UnloadedPart, ...]:
    text_width = lookup(config, "hidden_size") or 0
    totals: Counter[str] = Counter()
    names = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    totals[MTP] = (lookup(config, *names) or 0) * layer_bytes
    for part, key in ((VISION, "vision_config"), (AUDIO, "audio_config")):
        tower = config.get(key) or {}
        width = lookup(tower, "embed_dim", "hidden_size", "d_model") or 0
        depth = lookup(tower, "depth", "num_hidden_layers", "encoder_layers") or 0
        inner = lookup(tower, "intermediate_size", "encoder_ffn_dim") or 4 * width
        merged = width * (lookup(tower, "spatial_merge_size") or 1) ** 2
        totals[part] = 2 * depth * width * (4 * width + 2 * inner)
        totals[PROJECTOR] += 2 * merged * (merged + text_width)
    return tuple(
        UnloadedPart(k, size, "rough estimate from config.json")
        for k, size in totals.items()
        if size
    )
