"""Apply an adapter that `mlx_lm.lora` trained: LoRA, DoRA, or fully fine-tuned tensors."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from launcher.checkpoint.files import read_headers
from launcher.checkpoint.text_files import plain_utf8_folder, read_json
from launcher.engine.model.mlx_lm_compat import DoRALinear, dora_base_weight, load_adapters
from launcher.engine.model.weights import is_adapter
from launcher.errors import LaunchError, Problem, SettingsError

_CONFIG = "adapter_config.json"
_TENSORS = "adapters.safetensors"
_FLOAT32_BYTES = 4
_NORM_COPIES = 4  # float32 copies of a matrix: dequantized, its update, their sum, its square


class Dora(nn.Module):
    """A DoRA layer for inference, which computes its weight norms only once.

    mlx-lm's `DoRALinear` dequantizes its matrix and takes the norms at every call.
    """

    def __init__(self, trained: DoRALinear) -> None:
        super().__init__()
        self.linear = trained.linear
        self.scale = trained.scale
        self.lora_a = trained.lora_a
        self.lora_b = trained.lora_b
        adapted = dora_base_weight(trained) + (self.scale * self.lora_b.T) @ self.lora_a.T
        self.lora_gain = trained.m / mx.linalg.norm(adapted, axis=1)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.linear(x) + (self.scale * ((x @ self.lora_a) @ self.lora_b)).astype(x.dtype)
        gain = self.lora_gain.astype(x.dtype)
        if "bias" in self.linear:  # DoRA does not scale the bias
            return gain * (y - self.linear.bias) + self.linear.bias
        return gain * y


def adapt(model: nn.Module, folder: Path) -> None:
    """Apply the adapter in `folder` to the model. Its weights stay lazy, like the model's."""
    if (folder / "adapter_model.safetensors").exists() and not (folder / _TENSORS).exists():
        raise _adapter_error(
            f"{folder} holds an adapter in PEFT's format, which mlx-lm does not read. Merge it "
            "into its model with PEFT, and give that to --model."
        )
    for name in (_CONFIG, _TENSORS):
        if not (folder / name).is_file():
            raise _adapter_error(f"{folder} has no {name}. Name the folder that mlx_lm.lora wrote.")
    try:
        read_headers(folder / _TENSORS)
        read_json(folder / _CONFIG)
        # mlx-lm cannot read a config with a byte order mark, so it may be given a clean copy.
        with plain_utf8_folder(folder, [_CONFIG]) as source:
            load_adapters(model, str(source))
    except LaunchError as error:
        raise _adapter_error(str(error)) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = " ".join(" ".join(str(error).splitlines()[:2]).split()).rstrip(".")
        raise _adapter_error(
            f"mlx-lm cannot apply {folder} ({cause}). Name the model that it was trained on."
        ) from None
    layers = [
        (path, Dora(module))
        for path, module in model.named_modules()
        if isinstance(module, DoRALinear)
    ]
    if layers:
        model.update_modules(tree_unflatten(layers))
    model.eval()


def adapter_bytes(model: nn.Module) -> int:
    """Return the bytes that the adapter adds to the model's weights."""
    parameters: list[tuple[str, Any]] = tree_flatten(model.parameters())
    return sum(array.nbytes for path, array in parameters if is_adapter(path))


def scratch_bytes(model: nn.Module) -> int:
    """Return the temporary memory that computing the largest DoRA layer's norms takes."""
    layers = [module for module in model.modules() if isinstance(module, Dora)]
    largest = max((len(layer.lora_a) * len(layer.lora_gain) for layer in layers), default=0)
    return _NORM_COPIES * _FLOAT32_BYTES * largest


def _adapter_error(message: str) -> SettingsError:
    return SettingsError(Problem("", "model.adapter", message))
