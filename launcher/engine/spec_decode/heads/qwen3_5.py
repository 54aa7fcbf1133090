"""The multi-token-prediction head of Qwen3.5 to 3.8 and of Qwen3-Next, dense or with experts."""

import re
from collections.abc import Collection

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.spec_decode.heads.base import Config, DecoderHead, Tensors, text_config

_HEAD_TENSOR = re.compile(r"(?:.*\.)?mtp\.(.+)")
_EXPERT_TENSOR = re.compile(r"(.+)\.experts\.0\.(\w+_proj\.\w+)")


class QwenHead(DecoderHead):
    """`fc` over the normed embedding and hidden state, full-attention layers, and a norm."""

    model_types = ("qwen3_5", "qwen3_5_moe", "qwen3_next")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        section = text_config(config)
        width = section["hidden_size"]
        eps = section.get("rms_norm_eps", 1e-6)
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.norm = nn.RMSNorm(width, eps)
        decoder = {
            "model_type": "qwen3_next" if section.get("model_type") == "qwen3_next" else "qwen3_5",
            "num_hidden_layers": section.get("mtp_num_hidden_layers") or 1,
            "full_attention_interval": 1,
        }
        self.build_layers(section | decoder)

    @staticmethod
    def is_folder(config: Config) -> bool:
        return config.get("model_type") == "qwen3_5_mtp"

    @staticmethod
    def is_inside(config: Config, tensor_names: Collection[str]) -> bool:
        return config.get("model_type") in QwenHead.model_types and any(
            name.endswith("mtp.fc.weight") for name in tensor_names
        )

    def sanitize(self, tensors: Tensors) -> Tensors:
        """Pick the head's tensors, and convert them from the publisher's layout if they are in it.

        The publisher stores each norm's weight less 1. mlx-lm knows a whole checkpoint in that
        layout by its convolutions, and mlx-vlm a head's folder by the prefix `mtp.`.
        """
        own = {
            match[1]: array
            for name, array in tensors.items()
            if (match := _HEAD_TENSOR.fullmatch(name))
        }
        if self.is_folder(self.config):
            is_publishers = bool(own)
        else:
            is_publishers = any(
                name.endswith("conv1d.weight") and array.shape[-1] != 1
                for name, array in tensors.items()
            )
        own = own or dict(tensors)
        if is_publishers:
            own |= {name: array + 1 for name, array in own.items() if "norm" in name}
        return _with_stacked_experts(own, text_config(self.config).get("num_experts", 0))

    def predict(
        self, tokens: mx.array, hidden: mx.array, cache: list[object]
    ) -> tuple[mx.array, mx.array]:
        halves = [self.pre_fc_norm_embedding(self.embed(tokens)), self.pre_fc_norm_hidden(hidden)]
        hidden = self.norm(self.run_layers(self.fc(mx.concatenate(halves, axis=-1)), cache))
        return self.model_logits(hidden), hidden


def _with_stacked_experts(tensors: Tensors, num_experts: int) -> Tensors:
    """Convert experts to mlx-lm's `switch_mlp`: from a tensor each, or from fused gate and up."""
    for name in list(tensors):
        if match := _EXPERT_TENSOR.fullmatch(name):
            mlp, part = match.groups()
            experts = [tensors.pop(f"{mlp}.experts.{index}.{part}") for index in range(num_experts)]
            tensors[f"{mlp}.switch_mlp.{part}"] = mx.stack(experts)
        elif name.endswith(".experts.gate_up_proj"):
            mlp = name.removesuffix(".experts.gate_up_proj")
            gate, up = map(mx.contiguous, mx.split(tensors.pop(name), 2, axis=-2))
            tensors[f"{mlp}.switch_mlp.gate_proj.weight"] = gate
            tensors[f"{mlp}.switch_mlp.up_proj.weight"] = up
            tensors[f"{mlp}.switch_mlp.down_proj.weight"] = tensors.pop(f"{mlp}.experts.down_proj")
    return tensors
