"""Build a pooling model lazily, and read its `ModelSpec` from it."""

from typing import Any

import mlx.core as mx

from launcher.checkpoint import Checkpoint, is_on_hub
from launcher.engine.model.meta_tensors import lazy_tensors, never_evaluating
from launcher.engine.model.pooling.pooler import PoolingModel, TextBatch
from launcher.engine.model.pooling.registry import build_pooling_model
from launcher.engine.model.weights import cast, dtype_of, parameter_bytes
from launcher.engine.sizing import quantization, skeleton
from launcher.engine.sizing.activations import dense_bytes, widest_layer
from launcher.engine.sizing.config import attention_heads
from launcher.engine.sizing.pooling_config import read_pooling_spec
from launcher.errors import LaunchError
from launcher.memory.model_spec import ModelSpec
from launcher.memory.pooling_spec import PoolingSpec, Task


def size_pooling_model(
    name: str,
    source: Checkpoint,
    config: dict[str, Any],
    task: Task,
    dtypes: list[str | None],
    bits: int | None,
) -> list[ModelSpec]:
    """Return a `ModelSpec` for each of `dtypes`, where None is the checkpoint's own."""
    pooling_spec = read_pooling_spec(name, source.folder, config, task)

    def size(dtype: str | None) -> ModelSpec:
        try:
            model = _build(source, config, pooling_spec, dtype, bits)
            return _model_spec_of(name, model, source, config, pooling_spec, bits)
        except LaunchError:
            raise
        except Exception as error:  # a model's class may raise anything at this configuration
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200].rstrip(".")
        if source.missing:
            raise LaunchError(f"{name} lacks {source.missing[0]}. Fetch the model again.")
        raise LaunchError(
            f"{name} cannot be loaded to {task} ({cause}). The supported families are BERT, "
            "RoBERTa, XLM-R, ModernBERT, EmbeddingGemma, and mlx-lm's decoders with full attention."
        )

    first = size(dtypes[0])
    # A quantized model is never widened unless the user asks for it.
    rest = [
        first if first.quantized or dtype == first.dtype else size(dtype) for dtype in dtypes[1:]
    ]
    return [first, *rest]


def _build(
    source: Checkpoint,
    config: dict[str, Any],
    pooling_spec: PoolingSpec,
    dtype: str | None,
    bits: int | None,
) -> PoolingModel:
    """Build the lazy model, and apply the quantization and dtype that were asked for."""
    with never_evaluating():
        model = build_pooling_model(
            source.folder, config, pooling_spec, lazy_tensors(source.headers)
        )
    if not source.headers:
        skeleton.apply_config(model.backbone, config)
    if bits:
        quantization.convert(model.backbone, config, bits)
    cast(model, dtype or dtype_of(model.backbone))
    return model


def _model_spec_of(
    name: str,
    model: PoolingModel,
    source: Checkpoint,
    config: dict[str, Any],
    pooling_spec: PoolingSpec,
    bits: int | None,
) -> ModelSpec:
    """Gather the sizes and properties of a lazy model."""
    model(TextBatch.of([[0, 0]], label_tokens=(0, 1)))  # raises if its parts do not fit together
    layer_bytes, _ = widest_layer(model.backbone, [])
    heads = attention_heads(config)
    dtype = dtype_of(model)
    basis = "checkpoint headers" if source.headers else "our classes, from config.json"
    quantization_format = quantization.format_of(model)
    # A tensor that is stored in another dtype takes scratch memory while it is converted.
    converted = [
        array.nbytes
        for array in lazy_tensors(source.headers).values()
        if mx.issubdtype(array.dtype, mx.floating) and array.dtype != getattr(mx, dtype)
    ]
    tokenizer = source.folder / "tokenizer.json"
    return ModelSpec(
        name=name,
        model_type=config["model_type"],
        dtype=dtype,
        weights_bytes=parameter_bytes(model),
        weights_basis=f"{basis}, as if quantized to {bits} bits" if bits else basis,
        caches=(),
        context_limit=pooling_spec.max_length,
        vocab_size=config["vocab_size"],
        heads=heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        token_bytes=layer_bytes // 2,
        dense_layer_bytes=max(map(dense_bytes, model.backbone.layers)),
        load_bytes=max(converted, default=0),
        quantized=quantization_format is not None,
        quantization=quantization_format,
        mlx_only="quantization" in config,
        unreadable=source.unreadable,
        lacks_tokenizer=source.lacks_tokenizer,
        revision=source.folder.name if is_on_hub(name) else None,
        file_stamps=source.stamps,
        tokenizer_file_bytes=tokenizer.stat().st_size if tokenizer.exists() else None,
        pooling=pooling_spec,
    )
