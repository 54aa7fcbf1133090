"""Work out how a lazy model divides among the ranks of a cluster."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.checkpoint import Checkpoint
from launcher.engine.model.lora import adapter_bytes
from launcher.engine.model.parallel.graph_deps import find_inputs
from launcher.engine.model.parallel.layer_ranges import find_layer_ranges
from launcher.engine.model.parallel.tensor_parallel import shard
from launcher.engine.model.weights import parameter_bytes
from launcher.engine.sizing.config import attention_heads, lookup
from launcher.errors import Problem, SettingsError
from launcher.memory.model_spec import KVCacheSpec, ModelSpec, Segment, join_groups


def segments(
    model: nn.Module,
    cache_specs: list[list[KVCacheSpec]],
    source: Checkpoint,
    tensors: dict[str, mx.array],
) -> tuple[Segment, ...]:
    """Return the size and files of each range of layers that a pipeline cannot cut further.

    `cache_specs` has a list for each cache, since a `CacheList` holds several kinds of state.
    `tensors` are those that the model was built from.
    """
    layer_ranges = find_layer_ranges(model)
    blocks = [
        [model.layers[number] for number in layer_range.layers] for layer_range in layer_ranges
    ]
    weights = [
        [
            array
            for _, array in tree_flatten(
                [layer_range.borrowed, *(block.parameters() for block in range_blocks)]
            )
        ]
        for layer_range, range_blocks in zip(layer_ranges, blocks, strict=True)
    ]
    file_of = {key: name for name, headers in source.shards.items() for key in headers}
    return tuple(
        Segment(
            layer_range.layers,
            sum(map(parameter_bytes, range_blocks)),
            sum(map(adapter_bytes, range_blocks)),
            {path: array.nbytes for path, array in layer_range.borrowed.items()},
            join_groups(spec for index in layer_range.caches for spec in cache_specs[index]),
            frozenset(file_of[key] for key in keys),
        )
        for layer_range, range_blocks, keys in zip(
            layer_ranges, blocks, find_inputs(weights, tensors), strict=True
        )
    )


def shard_spec(
    model: nn.Module, config: dict[str, Any], ranks: int, measure: Callable[[nn.Module], ModelSpec]
) -> ModelSpec:
    """Shard the model for tensor parallelism and size rank 0's part. All ranks' are equal."""
    heads = attention_heads(config)
    model_type = config["model_type"]
    kv_heads = lookup(config, "num_key_value_heads") or heads
    if not hasattr(model, "shard"):
        raise _split_error(f"mlx-lm cannot shard {model_type} models")
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise _split_error(
            f"{heads} heads with {kv_heads} KV heads do not divide among {ranks} nodes"
        )
    largest_tensor_bytes = max(array.nbytes for _, array in tree_flatten([*model.layers]))
    try:
        shard(model, 0, ranks)
        model_spec = measure(model)
    except Exception as error:  # the model's own code may raise anything at these sizes
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise _split_error(f"mlx-lm cannot shard this model {ranks} ways ({cause})") from None
    # Loading reads each tensor whole, and then copies this rank's slice out of it.
    return replace(
        model_spec, heads=heads // ranks, load_bytes=model_spec.load_bytes + largest_tensor_bytes
    )


def _split_error(cause: str) -> SettingsError:
    return SettingsError(Problem("", "cluster.split", f"{cause}. Use pipeline."))
