"""Quantize a model to disk as `mlx_lm.convert` does, holding only a few tensors at a time."""

import io
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from launcher.checkpoint.files import (
    CONFIGS,
    IMAGE_PROCESSOR_CONFIGS,
    INDEX,
    MODEL_FILES,
    WEIGHTS,
    weight_files,
)
from launcher.checkpoint.text_files import matching_files, read_json
from launcher.engine.model.loader import model_and_config, open_shards, wait_for_memory
from launcher.engine.model.meta_tensors import never_evaluating
from launcher.engine.model.mlx_lm_compat import get_total_parameters, quantize_model, save_config
from launcher.engine.model.multimodal.registry import new_tower
from launcher.engine.model.page_cache import drop_pages
from launcher.engine.model.patching import leaf_modules
from launcher.engine.model.weights import cast
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.gauge import Reading
from launcher.progress import progress
from launcher.settings.schema import Settings
from launcher.settings.sizes import GIB, format_size

_MAX_SHARD_BYTES = 2 * GIB


def cast_as_configured(model: nn.Module, config: dict[str, Any]) -> None:
    """Cast a lazy model to the dtype that `mlx_lm.convert` reads from its configuration."""
    dtype = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
    if dtype in ("float16", "bfloat16", "float32"):
        cast(model, dtype)


def convert(
    source: Path,
    destination: Path,
    bits: int,
    available_bytes: int,
    settings: Settings,
    read_memory: Callable[[], Reading],
    drop_page_cache: bool = False,
    keeps_tower: bool = False,
) -> None:
    """Write the model in `source` to `destination` in `bits` bits, within `available_bytes`.

    The tensors are mlx-lm's. Only the shards are smaller, since each is held until it is written.
    With `keeps_tower`, the vision tower is written too, and is not quantized.
    """
    tensors = open_shards(source, weight_files(source))
    stored_bytes = max(array.nbytes for array in tensors.values())
    tower_weights = {}
    if keeps_tower:
        tower_weights = new_tower(source, read_json(source / "config.json")).stored_weights(tensors)
    with never_evaluating():
        model, config = model_and_config(source, tensors, settings.model.trust_remote_code)
    largest_bytes = _largest_tensor_bytes(model)
    cast_as_configured(model, config)
    largest_bytes = max(largest_bytes, _largest_tensor_bytes(model))
    # One tensor is held as it is stored, as it is stacked, split or cast, and as it is quantized.
    working_bytes = max(stored_bytes, largest_bytes) + 2 * largest_bytes
    if working_bytes > available_bytes:
        raise DoesNotFit(
            f"Quantizing its largest tensor takes {format_size(working_bytes)}, and the budget "
            f"leaves {format_size(max(available_bytes, 0))}. Raise the budget, or pull a quantized "
            "release; mlx-community on the hub has most."
        )
    num_quantized = _num_quantized(model)
    with redirect_stdout(io.StringIO()):
        model, config = quantize_model(model, config, None, bits)
    if _num_quantized(model) == num_quantized:
        raise LaunchError("It has no layer that mlx-lm can quantize. Serve it as it is.")
    keeps_vision = keeps_tower or "vision_tower" in getattr(model, "model", {})
    save_config(config, destination / "config.json", keep_vision_config=keeps_vision)
    _copy_small_files(source, destination)

    def before_tensor() -> None:
        if drop_page_cache:
            drop_pages([*source.glob(WEIGHTS), *destination.glob(WEIGHTS)])
        wait_for_memory(working_bytes, settings.memory, read_memory)

    max_shard_bytes = min(available_bytes - working_bytes, _MAX_SHARD_BYTES)
    _save_weights(model, tower_weights, destination, max_shard_bytes, before_tensor)


def _largest_tensor_bytes(model: nn.Module) -> int:
    return max(array.nbytes for _, array in tree_flatten(model.parameters()))


def _num_quantized(model: nn.Module) -> int:
    return sum("scales" in leaf for leaf in leaf_modules(model))


def _copy_small_files(source: Path, destination: Path) -> None:
    """Copy the tokenizer, the templates, any code and the image processor's settings."""
    rewritten = matching_files(source, (WEIGHTS, INDEX, *CONFIGS))
    wanted = matching_files(source, (*MODEL_FILES, *IMAGE_PROCESSOR_CONFIGS))
    for path in set(wanted).difference(rewritten):
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _save_weights(
    model: nn.Module,
    tower_weights: dict[str, mx.array],
    folder: Path,
    max_shard_bytes: int,
    before_tensor: Callable[[], None],
) -> None:
    """Evaluate the weights one by one into shards, and write their index.

    This empties `model` and `tower_weights`.
    """
    shards = _split_into_shards(
        [*tree_flatten(model.parameters()), *tower_weights.items()], max_shard_bytes
    )
    tower_weights.clear()
    total_bytes = sum(array.nbytes for shard in shards for array in shard.values())
    metadata = {"total_size": total_bytes, "total_parameters": get_total_parameters(model)}
    model.update(tree_map(lambda _: mx.array([]), model.parameters()))
    num_shards = len(shards)
    weight_map: dict[str, str] = {}
    with progress("Quantizing", total_bytes, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        for number in range(1, num_shards + 1):
            shard = shards.popleft()  # the last reference to the shard before, which is freed
            for key in shard:
                mx.clear_cache()
                before_tensor()
                mx.eval(shard[key])
                mx.synchronize()
                bar.update(shard[key].nbytes)
            numbering = f"-{number:05}-of-{num_shards:05}" if num_shards > 1 else ""
            file_name = f"model{numbering}.safetensors"
            mx.save_safetensors(str(folder / file_name), shard, metadata={"format": "mlx"})
            weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
    (folder / INDEX).write_text(json.dumps(index, indent=4))


def _split_into_shards(
    weights: Iterable[tuple[str, mx.array]], max_shard_bytes: int
) -> deque[dict[str, mx.array]]:
    """Group tensors in their order. One that is larger than the limit gets a shard of its own."""
    shards: deque[dict[str, mx.array]] = deque()
    shard_bytes = 0
    for key, array in weights:
        if not shards or shard_bytes + array.nbytes > max_shard_bytes:
            shards.append({})
            shard_bytes = 0
        shards[-1][key] = array
        shard_bytes += array.nbytes
    return shards
