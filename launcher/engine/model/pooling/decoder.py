"""One of mlx-lm's causal models as a backbone, as in Qwen3-Embedding and Qwen3-Reranker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.loader import model_from_tensors
from launcher.engine.model.mlx_lm_compat import KVCache, build_model, make_prompt_cache
from launcher.engine.model.patching import patched
from launcher.engine.model.pooling.backbone import Backbone, in_query_blocks

_EMBEDDING = "model.embed_tokens."
# Keys of config.json with which a family changes its logits after the LM head.
_LOGIT_OPTIONS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


class Decoder(Backbone):
    """A causal model without its LM head. Right padding needs no mask: no real token sees it."""

    def __init__(self, model: nn.Module, lm_head: nn.Module | None) -> None:
        """`lm_head` is None if the head is tied to the embedding, or is not needed."""
        super().__init__()
        self.model = model
        self.lm_head = lm_head

    @property
    def layers(self) -> list[nn.Module]:  # type: ignore[override]
        return list(self.model.layers)

    def __call__(
        self,
        tokens: mx.array,
        is_token: mx.array | None = None,
        is_document: mx.array | None = None,
        cache: object = None,
    ) -> mx.array:
        with patched([mx.fast], _causal_attention, "scaled_dot_product_attention"):
            return self.model(tokens)

    def logits_of(self, hidden_states: mx.array, token_ids: mx.array) -> mx.array:
        """Return the logits of just these tokens, from their rows of the LM head."""
        head = self.model.embed_tokens if self.lm_head is None else self.lm_head
        rows = head.weight[token_ids]
        if "scales" in head:
            biases = None if head.get("biases") is None else head.biases[token_ids]
            scales = head.scales[token_ids]
            rows = mx.dequantize(rows, scales, biases, head.group_size, head.bits, head.mode)
        logits = hidden_states @ rows.T
        return logits + head.bias[token_ids] if "bias" in head else logits


def build_decoder(
    folder: Path, config: dict[str, Any], tensors: dict[str, mx.array], needs_logits: bool
) -> Decoder:
    """Build mlx-lm's model on a checkpoint's tensors, or from its config if there are none."""
    if needs_logits and any(config.get(key) for key in _LOGIT_OPTIONS):
        raise ValueError("it scales its logits")
    if tensors:
        model = model_from_tensors(folder, _as_causal_lm(tensors, config, needs_logits), False)
    else:
        model = build_model(config)
    is_plain = all(type(cache) is KVCache for cache in make_prompt_cache(model))
    if not (is_plain and "model" in model) or config.get("use_bidirectional_attention"):
        raise ValueError(f"{config['model_type']} is not a plain causal transformer")
    model.eval()
    return Decoder(model.model, model.get("lm_head") if needs_logits else None)


def _as_causal_lm(
    tensors: dict[str, mx.array], config: dict[str, Any], needs_logits: bool
) -> dict[str, mx.array]:
    """Rename a bare transformer's tensors as mlx-lm expects them. This empties `tensors`.

    An embedding model may be saved without its LM head. The embedding then stands in for it, so
    that mlx-lm's loader finds every tensor.
    """
    renamed = {
        key if key.startswith(("model.", "lm_head.")) else f"model.{key}": array
        for key, array in tensors.items()
    }
    tensors.clear()
    lacks_head = "lm_head.weight" not in renamed and config.get("tie_word_embeddings") is False
    if lacks_head and not needs_logits:
        for key in [key for key in renamed if key.startswith(_EMBEDDING)]:
            renamed[key.replace(_EMBEDDING, "lm_head.")] = renamed[key]
    return renamed


def _causal_attention(
    call: Callable[..., mx.array],
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    **options: Any,
) -> mx.array:
    """Run causal attention in blocks of queries. MLX aligns a block's mask with the last key."""
    if not isinstance(options.get("mask"), str):
        return call(queries, keys, values, **options)

    def attend(block: slice) -> mx.array:
        seen = slice(0, block.stop)
        return call(queries[:, :, block], keys[:, :, seen], values[:, :, seen], **options)

    return in_query_blocks(attend, queries.shape[2])
