"""Choose a pooling model's backbone by its config.json, and put a checkpoint's tensors in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.checkpoint.files import DENSE_WEIGHTS, Headers
from launcher.checkpoint.text_files import read_json
from launcher.engine.model.loader import open_shards
from launcher.engine.model.pooling.backbone import Encoder
from launcher.engine.model.pooling.bert import Bert, Roberta
from launcher.engine.model.pooling.decoder import build_decoder
from launcher.engine.model.pooling.gemma import EmbeddingGemma
from launcher.engine.model.pooling.modernbert import ModernBert
from launcher.engine.model.pooling.pooler import Dense, PoolingModel
from launcher.errors import LaunchError
from launcher.memory.pooling_spec import PoolingSpec

# By `model_type`. mlx-lm has no encoders.
_ENCODERS: dict[str, type[Encoder]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "modernbert": ModernBert,
}


def encoder_class(config: Mapping[str, Any]) -> type[Encoder] | None:
    """Return our class for a model that is an encoder, or None for any other."""
    model_type = str(config.get("model_type"))
    if model_type == "gemma3_text" and config.get("use_bidirectional_attention"):
        return EmbeddingGemma
    return _ENCODERS.get(model_type)


def build_pooling_model(
    folder: Path, config: dict[str, Any], pooling_spec: PoolingSpec, tensors: dict[str, mx.array]
) -> PoolingModel:
    """Build the model on the tensors of its main checkpoint, without reading them.

    With no tensors its weights are random and lazy, as those of its dense layers always are here.
    """
    modes = pooling_spec.modes
    head = nn.Sequential(*map(Dense, pooling_spec.dense))
    encoder = encoder_class(config)
    if not encoder:
        decoder = build_decoder(folder, config, tensors, pooling_spec.scores_tokens)
        return PoolingModel(decoder, modes or ["lasttoken"], head, pooling_spec)
    if pooling_spec.task == "rerank":
        mode, head = encoder.make_classifier(config)
        modes = (mode,)
    model = PoolingModel(encoder(config), modes, head, pooling_spec)
    if tensors:
        renamed = {encoder.rename(key): array for key, array in tensors.items()}
        tensors.clear()  # so that a tensor is freed once it has been converted
        _load(model.backbone, "backbone.", renamed, config)
        if pooling_spec.task == "rerank":
            _load(model.head, "head.", renamed, config)
    return model


def lazy_pooling_model(
    folder: Path, shards: Mapping[str, Headers], pooling_spec: PoolingSpec
) -> PoolingModel:
    """Build the model on all of its files' tensors, without reading them."""
    config = read_json(folder / "config.json")
    model = build_pooling_model(folder, config, pooling_spec, open_shards(folder, shards))
    for index, dense_spec in enumerate(pooling_spec.dense):
        path = folder / dense_spec.folder / DENSE_WEIGHTS
        if not path.exists():
            raise LaunchError(f"{path} is missing. Fetch it from the model's release.")
        _load(model.head.layers[index], "", mx.load(str(path)), config)
    return model


def _load(
    module: nn.Module, prefix: str, tensors: Mapping[str, mx.array], config: dict[str, Any]
) -> None:
    """Give a module the tensors under `prefix`, and quantize the layers that have scales.

    Tensors that the module has no use for, such as a masked-LM head, are left out.
    """

    def quantization_of(path: str, layer: nn.Module) -> dict[str, Any] | bool:
        if f"{prefix}{path}.scales" not in tensors:
            return False
        in_features = layer.weight.shape[-1]
        return {
            "group_size": in_features // tensors[f"{prefix}{path}.scales"].shape[-1],
            "bits": 32 * tensors[f"{prefix}{path}.weight"].shape[-1] // in_features,
            "mode": config["quantization"].get("mode", "affine"),
        }

    nn.quantize(module, class_predicate=quantization_of)
    paths = [path for path, _ in tree_flatten(module.parameters())]
    if missing := [path for path in paths if prefix + path not in tensors]:
        raise ValueError(f"the checkpoint has no tensor for {prefix}{missing[0]}")
    module.load_weights([(path, tensors[prefix + path]) for path in paths])
