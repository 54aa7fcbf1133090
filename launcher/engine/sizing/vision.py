"""Size a model's vision tower from its configuration and its tensors' headers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.multimodal.registry import FAMILIES, new_tower, set_weights
from launcher.engine.model.multimodal.tower import Tower
from launcher.engine.model.patching import leaf_modules
from launcher.engine.model.weights import cast, parameter_bytes
from launcher.engine.sizing.config import lookup
from launcher.memory.model_spec import ModelSpec
from launcher.memory.vision_spec import VisionSpec

# The temporaries of half a layer: the outputs of its widest linear layers, further copies of that
# size, and copies of the hidden state. A GELU that is not compiled holds four, and the CPU may free
# a fifth late.
_WIDEST_COPIES = 5
_HIDDEN_COPIES = 4
_MIN_HEAD_SIZE = 64  # mlx-vlm pads smaller heads
_NOT_INSTALLED = (
    "it needs mlx-vlm, which `python3 bootstrap.py` installs, as does `pip install -e '.[vision]'` "
    "in the project's folder"
)


def with_tower(
    model_spec: ModelSpec, folder: Path, config: dict[str, Any], tensors: Mapping[str, mx.array]
) -> ModelSpec:
    """Return the spec with its `available_vision`, or with the reason why its tower cannot run."""
    if not config.get("vision_config"):
        return model_spec

    def without(reason: str) -> ModelSpec:
        return replace(model_spec, vision_off_reason=reason)

    if config["model_type"] not in FAMILIES:
        return without(f"the tower of {config['model_type']} models is not supported")
    try:
        tower = new_tower(folder, config)
        # Counted before the layers are quantized, which packs their weights.
        matrix_shapes = [
            leaf.weight.shape
            for leaf in leaf_modules(tower.layers[0])
            if isinstance(leaf, nn.Linear)
        ]
        if tensors:
            weights = tower.own_weights(tensors)
            if not weights:
                return without("its files hold no weights for the tower")
            set_weights(tower, weights, config)
    except ImportError:
        return without(_NOT_INSTALLED)
    except Exception as error:  # mlx-vlm's class may raise anything at this configuration
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200].rstrip(".: ")
        return without(f"mlx-vlm cannot load its tower ({cause})")
    traits = tower.traits
    needs_own_attention = traits.rope_sections or traits.bidirectional
    if not model_spec.batches or (needs_own_attention and not model_spec.direct_attention):
        return without("its text model keeps a kind of cache that pictures cannot enter")
    cast(tower, model_spec.dtype)
    basis = "checkpoint headers" if tensors else "mlx-vlm's classes, from config.json"
    vision = _spec_of(tower, matrix_shapes, model_spec, config)
    return replace(model_spec, available_vision=replace(vision, weights_basis=basis))


def _spec_of(
    tower: Tower, matrix_shapes: list[tuple[int, int]], text: ModelSpec, config: dict[str, Any]
) -> VisionSpec:
    """Gather a tower's sizes. `matrix_shapes` are those of the linear layers in one block."""
    traits = tower.traits
    num_layers = len(tower.layers)
    widths = [outputs for outputs, _ in matrix_shapes]
    widest_bytes = text.item_bytes * max(widths) * (widths.count(max(widths)) + _WIDEST_COPIES)
    head_size = traits.width // traits.heads
    hidden_bytes = text.item_bytes * traits.heads * max(head_size, _MIN_HEAD_SIZE)
    text_width = lookup(config, "hidden_size")
    weight_bytes = 0.5 if text.quantized else text.item_bytes
    token_work = (text.active_bytes or text.weights_bytes) / weight_bytes  # multiply-adds
    patch_work = num_layers * sum(outputs * inputs for outputs, inputs in matrix_shapes)
    return VisionSpec(
        family=config["model_type"],
        layout=traits.layout,
        max_pixels=traits.layout.max_pixels,
        weights_bytes=parameter_bytes(tower),
        patches_per_token=traits.patches_per_token,
        pass_patches=traits.pass_patches,
        patch_bytes=widest_bytes + _HIDDEN_COPIES * hidden_bytes,
        hidden_bytes=hidden_bytes,
        heads=traits.heads,
        head_size=head_size,
        num_deepstack_layers=traits.num_deepstack_layers,
        feature_bytes=(1 + traits.num_deepstack_layers) * text_width * text.item_bytes,
        patch_cost=patch_work / token_work,
        pair_cost=num_layers * 2 * traits.width / token_work,
        has_grid_positions=bool(traits.rope_sections),
        is_bidirectional=bool(traits.bidirectional),
    )
