"""What every kind of draft head provides, and what it borrows from the model that it drafts for."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model import caches
from launcher.engine.model.mlx_lm_compat import build_model, make_prompt_cache
from launcher.engine.model.patching import set_private_attr

Config = dict[str, Any]  # the contents of a config.json
Tensors = dict[str, mx.array]


def text_config(config: Config) -> Config:
    """Return the language model's section of a configuration."""
    section: Config = config.get("text_config") or config
    return section


class DraftHead(nn.Module):
    """Predicts the token after next, from a hidden state of the model and the token that follows.

    mlx-lm's loader builds a head from a config.json, and passes the tensors through `sanitize`.
    Both are those of the head's own folder, or of the model's checkpoint if the head lies in it.
    """

    # The model types that this kind can draft for. If empty, it can draft for any.
    model_types: ClassVar[Collection[str]] = ()

    layers: list[nn.Module]

    def __init__(self, config: Config) -> None:
        super().__init__()
        set_private_attr(self, "config", config)

    @staticmethod
    def is_folder(config: Config) -> bool:
        """Return whether this is the config.json of a folder with a head of this kind."""
        raise NotImplementedError

    @staticmethod
    def is_inside(config: Config, tensor_names: Collection[str]) -> bool:
        """Return whether a model's checkpoint holds a head of this kind."""
        return False

    def expected_of_model(self) -> Mapping[str, Any]:
        """Return the values that the model's configuration must have for this head to suit it."""
        section = text_config(self.config)
        return {key: section[key] for key in ("hidden_size", "vocab_size")}

    def bind(self, model: nn.Module) -> None:
        """Borrow the model's embedding and output matrix. They stay the model's parameters."""
        language_model = getattr(model, "language_model", model)
        set_private_attr(self, "language_model", language_model)
        set_private_attr(self, "backbone", language_model.model)

    def tapped_modules(self) -> list[nn.Module]:
        """Return the model's modules whose outputs, side by side, are the head's hidden states."""
        return [self.backbone.norm]

    def make_cache(self) -> list[Any]:
        """Return empty mlx-lm caches for the keys and values that the head keeps."""
        raise NotImplementedError

    def borrowed_caches(self) -> Sequence[int]:
        """Return the indices of the model's caches that a head with none of its own reads."""
        return ()

    def predict(
        self, tokens: mx.array, hidden: mx.array, cache: list[Any]
    ) -> tuple[mx.array, mx.array]:
        """Return the logits, and the hidden states from which the following tokens are drafted.

        `tokens` has the token that follows each position of `hidden`.
        """
        raise NotImplementedError

    def write_context(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> None:
        """Store the keys and values for these positions. MLX computes only what they need."""
        self.predict(tokens, hidden, cache)

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        """Run on made-up hidden states, so that dry runs and backends can treat it as a model."""
        return self.predict(tokens, mx.zeros_like(self.embed(tokens)), cache)[0]

    def embed(self, tokens: mx.array) -> mx.array:
        """Return the model's own input embeddings."""
        embeddings = self.backbone.embed_tokens(tokens)
        scale = getattr(self.backbone, "embed_scale", None)
        return embeddings if scale is None else embeddings * scale

    def model_logits(self, hidden: mx.array) -> mx.array:
        """Apply the model's own output matrix."""
        if "lm_head" in self.language_model:
            return self.language_model.lm_head(hidden)
        return self.backbone.embed_tokens.as_linear(hidden)


class DecoderHead(DraftHead):
    """A head whose layers are decoder layers of its model's family, with KV of their own."""

    def build_layers(self, decoder_config: Config) -> nn.Module:
        """Take the layers of the mlx-lm model with this configuration, and return that model."""
        decoder = build_model(copy.deepcopy(decoder_config))
        self.layers = list(decoder.layers)
        blanks = make_prompt_cache(decoder)
        set_private_attr(self, "blanks", blanks)
        return decoder

    def make_cache(self) -> list[Any]:
        return list(copy.deepcopy(self.blanks))

    def run_layers(self, hidden: mx.array, cache: list[Any], array_mask: bool = False) -> mx.array:
        """Run the decoder layers. Some families' attention needs its mask as an array."""
        first_cache = next(caches.flatten(cache))
        mask = first_cache.make_mask(hidden.shape[1], return_array=array_mask, window_size=None)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            hidden = layer(hidden, mask, layer_cache)
        return hidden


class BlockHead(DecoderHead):
    """A head that drafts all its tokens in one pass, in place of `predict`'s one at a time.

    The block is a sequence's last token, followed by a mask token for each draft token.
    """

    block_size: int  # the longest block that it was trained on
    mask_token: int
    is_causal: bool  # if not, each token of a block attends to the whole block

    def fill_block(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        """Return the logits of the token at each position of the block."""
        raise NotImplementedError

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return self.fill_block(tokens, cache)
