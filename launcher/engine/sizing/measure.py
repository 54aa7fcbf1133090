"""Reading a ModelShape off a lazy model."""

import sys
from collections.abc import Callable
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
from launcher.checkpoint.files import ADAPTER_FILES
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
from launcher.engine.model.patching import leaf_modules, patched
from launcher.engine.model.weights import cast, dtype_of, parameter_bytes
from launcher.engine.sizing import quantization, skeleton, splits, unloaded
from launcher.engine.sizing.config import attention_heads, context_limit, lookup, rough_shape
from launcher.engine.sizing.slow_paths import find_slow_paths
from launcher.engine.sizing.state import groups_by_cache
from launcher.errors import LaunchError
from launcher.memory.model_spec import KVCacheSpec, ModelSpec, join_groups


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
) -> list[ModelSpec]:
    """With `bits`, the shapes are those of the model after `mlx_lm.convert`.

    With a `split`, they also tell how it divides among so many ranks.
    """
    found = checkpoint.describe(name)
    config = decode_tagged_floats(checkpoint.read_json(found.folder / "config.json"))
    if config.get("model_file") and not trust_remote_code:
        raise LaunchError(f"{name} brings its own code. If you trust it, add --trust-remote-code.")
    if config.get("model_file"):
        found = replace(found, folder=checkpoint.fetch_code(name))

    adapter_stamps = stamp_files(Path(adapter), ADAPTER_FILES) if adapter else {}
    tensors = {
        key: array
        for shard, headers in found.shards.items()
        for key, array in lazy_shard(found.folder / shard, headers).items()
    }
    build = partial(_build, found.folder, tensors, config, trust_remote_code, adapter, bits)

    def measure(model: nn.Module) -> tuple[ModelSpec, list[list[KVCacheSpec]]]:
        structure = infer_cache_layout(model, kv_bits, max_kv_size)
        groups = groups_by_cache(model, structure)
        shape = _size(name, model, structure, join_groups(chain(*groups)), found, config)
        return replace(shape, adapter=adapter, adapter_stamps=adapter_stamps), groups

    def size(dtype: str | None) -> ModelSpec:
        try:
            model = build(dtype)
            shape, groups = measure(model)
            if bits:
                basis = f"{shape.weights_basis}, as if quantized to {bits} bits"
                shape = replace(shape, weights_basis=basis, load_bytes=scratch_bytes(model))
            if split == "pipeline":
                return replace(shape, segments=splits.segments(model, groups, found, tensors))
            if split == "tensor":
                own = splits.one_shard(build(dtype), config, ranks, lambda part: measure(part)[0])
                return replace(shape, shard=own)
            return shape
        except LaunchError:
            raise
        except Exception as error:  # whatever mlx-lm's class raises at this configuration
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200].rstrip(".")
            reason = f"mlx-lm cannot load {name} ({cause})."
        if found.missing:
            more = f" and {len(found.missing) - 1} more" if found.missing[1:] else ""
            raise LaunchError(f"{name} lacks {found.missing[0]}{more}. Fetch the model again.")
        with suppress(TypeError, ValueError, AttributeError):
            shape = rough_shape(name, config, dtype or "bfloat16", reason, bits)
            if shape.weights_bytes:
                layer_bytes = shape.weights_bytes // max(shape.caches[0].layers, 1)
                return replace(shape, unloaded=unloaded.from_config(config, layer_bytes))
        raise LaunchError(f"{reason} Its config.json does not describe a language model.")

    first = size(dtypes[0])
    # A quantized model is never widened unless the user asks for it.
    fixed = first.unsupported_reason or (first.quantized and not first.float_experts)
    return [first, *(first if fixed or d == first.dtype else size(d) for d in dtypes[1:])]


def _build(
    folder: Path,
    tensors: dict[str, mx.array],
    config: dict[str, Any],
    trust: bool,
    adapter: str | None,
    bits: int | None,
    dtype: str | None,
) -> nn.Module:
    model = (
        skeleton.from_tensors(folder, tensors, trust) if tensors else skeleton.from_config(config)
    )
    if bits:
        quantization.convert(model, config, bits)
    if adapter:
        adapt(model, Path(adapter))
    if dtype:
        cast(model, dtype)
    return model


def _size(
    name: str,
    model: nn.Module,
    structure: CacheLayout,
    groups: tuple[KVCacheSpec, ...],
    found: checkpoint.Checkpoint,
    config: dict[str, Any],
) -> ModelSpec:
    folder, headers = found.folder, found.headers
    state = make_prompt_cache(model)
    (first, logits), (second, _) = (_widest_layer(model, state) for _ in range(2))
    keys = [c.keys for c in caches.flatten(state) if getattr(c, "keys", None) is not None]
    leaves, tokenizer = leaf_modules(model), folder / "tokenizer.json"
    shape = ModelSpec(
        name=name,
        model_type=config["model_type"],
        dtype=dtype_of(model),
        weights_bytes=parameter_bytes(model),
        weights_basis="checkpoint headers" if headers else "mlx-lm's classes, from config.json",
        caches=groups,
        context_limit=context_limit(config),
        vocab_size=min(logits.shape[-1], lookup(config, "vocab_size") or sys.maxsize),
        heads=attention_heads(config),
        head_size=max((array.shape[-1] for array in keys), default=0),
        token_bytes=first // 2,
        context_bytes=max(second - first, 0) // 2,
        dense_layer_bytes=max(map(_dense_bytes, model.layers)),
        quantized=any("scales" in leaf for leaf in leaves),
        quantization=quantization.format_of(model),
        adapter_bytes=adapter_bytes(model),
        mlx_only="quantization" in config or any(".switch_mlp." in key for key in headers),
        unreadable=found.unreadable,
        lacks_tokenizer=found.lacks_tokenizer,
        revision=None if Path(name).is_absolute() else folder.name,
        file_stamps=found.stamps,
        float_experts=any(isinstance(leaf, SwitchLinear) for leaf in leaves),
        batches=structure.batches,
        slow_paths=find_slow_paths(structure),
        direct_attention=all(
            layer.kind in ("attention", "recurrent") for layer in structure.layers
        ),
        tokenizer_file_bytes=tokenizer.stat().st_size if tokenizer.exists() else None,
        tokenizer_defaults=getattr(
            sys.modules.get(type(model).__module__), "TOKENIZER_DEFAULTS", {}
        ),
    )
    if not headers:
        return replace(
            shape,
            weights_bytes=shape.weights_bytes - skeleton.duplicate_head_bytes(model, config),
            unloaded=unloaded.from_config(config, parameter_bytes(model.layers[-1])),
        )
    stored = {key: array.nbytes for key, array in lazy_tensors(headers).items()}
    sizes = set(stored.values())
    converted = [a.nbytes for _, a in tree_flatten(model.parameters()) if a.nbytes not in sizes]
    load_bytes = max([*converted, scratch_bytes(model)])
    return replace(shape, load_bytes=load_bytes, unloaded=unloaded.from_tensors(stored, config))


def _widest_layer(model: nn.Module, state: list[Any]) -> tuple[int, mx.array]:
    """Feed two tokens. Returns the most bytes that one layer's parts put out, and the logits."""
    totals = [0]

    def begin(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        totals.append(0)
        return call(*args, **kwargs)

    def count(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        totals[-1] += getattr(output, "nbytes", 0)
        return output

    parts = [leaf for layer in model.layers for leaf in leaf_modules(layer) if callable(leaf)]
    with patched(list(model.layers), begin), patched(parts, count):
        logits = model(mx.zeros((1, 2), mx.int32), cache=state)
    return max(totals), logits


def _dense_bytes(layer: nn.Module) -> int:
    matrices = [leaf for leaf in leaf_modules(layer) if isinstance(leaf, nn.QuantizedLinear)]
    return sum(2 * leaf.weight.size * 32 // leaf.bits for leaf in matrices)
