"""Build a model lazily, and read its `ModelSpec` from it."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher import checkpoint
from launcher.checkpoint.files import ADAPTER_FILES, GENERATION_CONFIG, dispensable_json
from launcher.checkpoint.stamps import stamp_files
from launcher.engine.model import caches
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.lora import adapt, adapter_bytes, scratch_bytes
from launcher.engine.model.meta_tensors import lazy_shard, lazy_tensors
from launcher.engine.model.mlx_lm_compat import (
    SwitchLinear,
    decode_tagged_floats,
    make_prompt_cache,
)
from launcher.engine.model.patching import leaf_modules
from launcher.engine.model.weights import cast, dtype_of, parameter_bytes
from launcher.engine.sizing import draft_head, quantization, skeleton, splits, unloaded, vision
from launcher.engine.sizing.activations import dense_bytes, widest_layer
from launcher.engine.sizing.active_weights import active_bytes, count_expert_layers
from launcher.engine.sizing.config import attention_heads, context_limit, lookup, rough_model_spec
from launcher.engine.sizing.pooling import size_pooling_model
from launcher.engine.sizing.pooling_config import detect_task
from launcher.engine.sizing.slow_paths import find_slow_paths
from launcher.engine.sizing.state import kv_cache_specs
from launcher.engine.spec_decode.heads import kind_of_folder
from launcher.errors import LaunchError
from launcher.memory.model_spec import KVCacheSpec, ModelSpec, join_groups
from launcher.memory.pooling_spec import Task


def size_model(
    name: str,
    dtypes: list[str | None],
    kv_bits: int | None,
    max_kv_size: int | None,
    trust_remote_code: bool,
    adapter: str | None = None,
    bits: int | None = None,
    split: str | None = None,
    ranks: int = 1,
    revision: str | None = None,
    draft: str | None = None,
    task: Task | None = None,
) -> list[ModelSpec]:
    """Return a `ModelSpec` for each of `dtypes`, where None is the checkpoint's own.

    With `bits`, the model is sized as `mlx_lm.convert` would quantize it. With a `split`, each spec
    also says how the model divides among `ranks` ranks. If `draft` names a draft head, that is
    sized with the model, in place of any head inside the checkpoint. Without a `task`, the
    files say what the model does.
    """
    source = checkpoint.describe(name, revision)
    config = decode_tagged_floats(checkpoint.read_json(source.folder / "config.json"))
    if kind := kind_of_folder(config):
        reason = (
            f"{name} is a draft head ({kind}), not a model. Name the model that it drafts for, and "
            "give the head with --draft-model."
        )
        return [_size_roughly(name, config, dtypes[0], reason, bits)] * len(dtypes)
    task = task or detect_task(source.folder, config)
    if task != "generate":
        if split:
            raise LaunchError(f"The task of {name} is {task}, and a cluster only generates.")
        return size_pooling_model(name, source, config, task, dtypes, bits)
    if config.get("model_file") and not trust_remote_code:
        raise LaunchError(f"{name} brings its own code. If you trust it, add --trust-remote-code.")
    if config.get("model_file"):
        source = replace(source, folder=checkpoint.fetch_code(name, revision))

    adapter_stamps = stamp_files(Path(adapter), ADAPTER_FILES) if adapter else {}
    tensors = {
        key: array
        for shard, headers in source.shards.items()
        for key, array in lazy_shard(source.folder / shard, headers).items()
    }
    build = partial(_build, source.folder, tensors, config, trust_remote_code, adapter, bits)

    # Converting a model drops the head inside it.
    head = draft_head.named_head(draft) or (
        None if bits else draft_head.head_inside(source, config)
    )

    def measure(model: nn.Module) -> tuple[ModelSpec, list[list[KVCacheSpec]]]:
        cache_layout = infer_cache_layout(model, kv_bits, max_kv_size)
        cache_specs = kv_cache_specs(model, cache_layout)
        model_spec = _model_spec_of(
            name, model, cache_layout, join_groups(chain(*cache_specs)), source, config
        )
        if head:
            head_spec = draft_head.size_head(
                head, model, config, cache_layout, kv_bits, max_kv_size
            )
        model_spec = replace(
            model_spec,
            adapter=adapter,
            adapter_stamps=adapter_stamps,
            available_head=head_spec if head else draft_head.missing_head(source, config),
        )
        return model_spec, cache_specs

    def size(dtype: str | None) -> ModelSpec:
        """Size the model in one dtype, or estimate it roughly if mlx-lm cannot build it."""
        try:
            model = build(dtype)
            model_spec, cache_specs = measure(model)
            if bits:
                basis = f"{model_spec.weights_basis}, as if quantized to {bits} bits"
                model_spec = replace(
                    model_spec, weights_basis=basis, load_bytes=scratch_bytes(model)
                )
            model_spec = vision.with_tower(model_spec, source.folder, config, tensors)
            if split == "pipeline":
                return replace(
                    model_spec, segments=splits.segments(model, cache_specs, source, tensors)
                )
            if split == "tensor":
                shard_spec = splits.shard_spec(
                    build(dtype), config, ranks, lambda part: measure(part)[0]
                )
                return replace(model_spec, shard=shard_spec)
            return model_spec
        except LaunchError:
            raise
        except Exception as error:  # mlx-lm's class may raise anything at this configuration
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200].rstrip(".")
            reason = (
                f"mlx-lm cannot load {name} ({cause}). Choose another model, or a newer mlx-lm."
            )
        if source.missing:
            more = f" and {len(source.missing) - 1} more" if source.missing[1:] else ""
            raise LaunchError(f"{name} lacks {source.missing[0]}{more}. Fetch the model again.")
        return _size_roughly(name, config, dtype, reason, bits)

    first = size(dtypes[0])
    # A quantized model is never widened unless the user asks for it.
    keeps_dtype = first.unsupported_reason or (first.quantized and not first.float_experts)
    rest = [first if keeps_dtype or dtype == first.dtype else size(dtype) for dtype in dtypes[1:]]
    return [first, *rest]


def _size_roughly(
    name: str, config: dict[str, Any], dtype: str | None, reason: str, bits: int | None
) -> ModelSpec:
    """Estimate from its configuration a model that cannot be served. `reason` says why not."""
    with suppress(TypeError, ValueError, AttributeError):
        model_spec = rough_model_spec(name, config, dtype or "bfloat16", reason, bits)
        if model_spec.weights_bytes:
            layer_bytes = model_spec.weights_bytes // max(model_spec.caches[0].layers, 1)
            return replace(model_spec, unloaded=unloaded.from_config(config, layer_bytes))
    raise LaunchError(f"The config.json of {name} does not describe a language model. {reason}")


def _build(
    folder: Path,
    tensors: dict[str, mx.array],
    config: dict[str, Any],
    trust_remote_code: bool,
    adapter: str | None,
    bits: int | None,
    dtype: str | None,
) -> nn.Module:
    """Build the lazy model, and apply the quantization, adapter and dtype that were asked for."""
    model = (
        skeleton.from_tensors(folder, tensors, trust_remote_code)
        if tensors
        else skeleton.from_config(config)
    )
    if bits:
        quantization.convert(model, config, bits)
    if adapter:
        adapt(model, Path(adapter))
    if dtype:
        cast(model, dtype)
    return model


def _model_spec_of(
    name: str,
    model: nn.Module,
    cache_layout: CacheLayout,
    cache_specs: tuple[KVCacheSpec, ...],
    source: checkpoint.Checkpoint,
    config: dict[str, Any],
) -> ModelSpec:
    """Gather the sizes and properties of a lazy model."""
    folder = source.folder
    headers = source.headers
    state = make_prompt_cache(model)
    # Each call feeds two tokens. The second's extra bytes are what two tokens of context cost.
    first_bytes, logits = widest_layer(model, state)
    second_bytes, _ = widest_layer(model, state)
    keys = [
        cache.keys for cache in caches.flatten(state) if getattr(cache, "keys", None) is not None
    ]
    leaves = leaf_modules(model)
    tokenizer = folder / "tokenizer.json"
    model_spec = ModelSpec(
        name=name,
        model_type=config["model_type"],
        dtype=dtype_of(model),
        weights_bytes=parameter_bytes(model),
        weights_basis="checkpoint headers" if headers else "mlx-lm's classes, from config.json",
        caches=cache_specs,
        context_limit=context_limit(config),
        vocab_size=min(logits.shape[-1], lookup(config, "vocab_size") or sys.maxsize),
        heads=attention_heads(config),
        head_size=max((array.shape[-1] for array in keys), default=0),
        token_bytes=first_bytes // 2,
        active_bytes=active_bytes(model),
        num_layers=len(model.layers),
        num_expert_layers=count_expert_layers(model),
        context_bytes=max(second_bytes - first_bytes, 0) // 2,
        dense_layer_bytes=max(map(dense_bytes, model.layers)),
        quantized=any("scales" in leaf for leaf in leaves),
        quantization=quantization.format_of(model),
        adapter_bytes=adapter_bytes(model),
        mlx_only="quantization" in config or any(".switch_mlp." in key for key in headers),
        unreadable=source.unreadable,
        lacks_tokenizer=source.lacks_tokenizer,
        revision=folder.name if checkpoint.is_on_hub(name) else None,
        file_stamps=source.stamps,
        float_experts=any(isinstance(leaf, SwitchLinear) for leaf in leaves),
        batches=cache_layout.batches,
        slow_paths=find_slow_paths(cache_layout),
        direct_attention=all(
            layer.kind in ("attention", "recurrent") for layer in cache_layout.layers
        ),
        tokenizer_file_bytes=tokenizer.stat().st_size if tokenizer.exists() else None,
        generation_config=dispensable_json(folder / GENERATION_CONFIG),
        tokenizer_defaults=getattr(
            sys.modules.get(type(model).__module__), "TOKENIZER_DEFAULTS", {}
        ),
    )
    if not headers:
        return replace(
            model_spec,
            weights_bytes=model_spec.weights_bytes - skeleton.duplicate_head_bytes(model, config),
            unloaded=unloaded.from_config(config, parameter_bytes(model.layers[-1])),
        )
    stored = {key: array.nbytes for key, array in lazy_tensors(headers).items()}
    stored_sizes = set(stored.values())
    sizes = {array.nbytes for _, array in tree_flatten(model.parameters())}
    # A parameter of a size that no stored tensor has is converted, which takes scratch memory. So
    # does a stored tensor that is cut in two, such as a gate and an up projection.
    converted = sizes - stored_sizes
    halved = {size for size in stored_sizes - sizes if size // 2 in sizes}
    load_bytes = max([*converted, *halved, scratch_bytes(model)])
    return replace(
        model_spec, load_bytes=load_bytes, unloaded=unloaded.from_tensors(stored, config)
    )
