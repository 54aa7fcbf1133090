"""The text model of SmolVLM and Idefics3, which is a Llama that mlx-lm does not know by name."""

import re
from typing import Any

import mlx.core as mx

MODEL_TYPES = ("idefics3", "smolvlm")

# transformers leaves its defaults out of a saved configuration.
_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
}


def model_classes(llama: Any, llama_args: Any) -> tuple[type, type]:
    """Derive the classes that mlx-lm's loader needs from those of its Llama."""

    class ModelArgs(llama_args):
        @classmethod
        def from_dict(cls, config: dict[str, Any]) -> Any:
            text = config["text_config"]
            outer = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
            rope = text.get("rope_parameters") or {}
            return llama_args.from_dict(_DEFAULTS | rope | text | outer | {"model_type": "llama"})

    class Model(llama):
        def sanitize(self, weights: dict[str, mx.array]) -> Any:
            """Drop the tower, and take both the publisher's names and mlx-community's."""
            renamed = {
                re.sub(r"^(model\.text_model|language_model)\.", "model.", key).replace(
                    "model.lm_head", "lm_head"
                ): array
                for key, array in weights.items()
                if not re.match(r"(model\.)?(vision_model|connector)\.", key)
            }
            return super().sanitize(renamed)

    return Model, ModelArgs
