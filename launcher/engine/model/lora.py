"""Putting what `mlx_lm.lora` trained on top of a model: LoRA, DoRA, or whole tensors."""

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

_CONFIG, _TENSORS = "adapter_config.json", "adapters.safetensors"
_NORM_COPIES = 4  # of a matrix in float32: dequantized, its update, their sum and its square


class Dora(nn.Module):
    """mlx-lm's layer dequantizes its matrix and takes the norm at every call. This does it once."""

    def __init__(self, trained: DoRALinear) -> None:
        super().__init__()
        self.linear, self.scale = trained.linear, trained.scale
        self.lora_a, self.lora_b = trained.lora_a, trained.lora_b
        adapted = dora_base_weight(trained) + (self.scale * self.lora_b.T) @ self.lora_a.T
        self.lora_gain = trained.m / mx.linalg.norm(adapted, axis=1)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.linear(x) + (self.scale * ((x @ self.lora_a) @ self.lora_b)).astype(x.dtype)
        gain = self.lora_gain.astype(x.dtype)
        if "bias" in self.linear:  # it is not scaled
            return gain * (y - self.linear.bias) + self.linear.bias
        return gain * y


def adapt(model: nn.Module, folder: Path) -> None:
    """Lazy, as the model's own weights are."""
    if (folder / "adapter_model.safetensors").exists() and not (folder / _TENSORS).exists():
        raise _refusal(
            f"{folder} holds an adapter in PEFT's format, which mlx-lm does not read. Merge it "
            "into its model with PEFT, and give that to --model."
        )
    for name in (_CONFIG, _TENSORS):
        if not (folder / name).is_file():
            raise _refusal(f"{folder} has no {name}. Name the folder that mlx_lm.lora wrote.")
    try:
        read_headers(folder / _TENSORS)
        read_json(folder / _CONFIG)
        with plain_utf8_folder(folder, [_CONFIG]) as source:
            load_adapters(model, str(source))
    except LaunchError as error:
        raise _refusal(str(error)) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = " ".join(" ".join(str(error).splitlines()[:2]).split()).rstrip(".")
        raise _refusal(
            f"mlx-lm cannot apply {folder} ({cause}). Name the model that it was trained on."
        ) from None
    layers = [(path, Dora(m)) for path, m in model.named_modules() if isinstance(m, DoRALinear)]
    if layers:
        model.update_modules(tree_unflatten(layers))
    model.eval()


def adapter_bytes(model: nn.Module) -> int:
    """What an adapter adds to the weights."""
    parameters: list[tuple[str, Any]] = tree_flatten(model.parameters())
    return sum(array.nbytes for path, array in parameters if is_adapter(path))


def scratch_bytes(model: nn.Module) -> int:
    """What loading it takes for a moment."""
    layers = [module for module in model.modules() if isinstance(module, Dora)]
    return _NORM_COPIES * 4 * max((len(x.lora_a) * len(x.lora_gain) for x in layers), default=0)


def _refusal(message: str) -> SettingsError:
    return SettingsError(Problem("", "model.adapter", message))
