"""How a lazy model divides among the ranks of a cluster."""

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
    groups: list[list[KVCacheSpec]],
    found: Checkpoint,
    tensors: dict[str, mx.array],
) -> tuple[Segment, ...]:
    """`groups` are those of each cache, and `tensors` what the model was built from."""
    sections = find_layer_ranges(model)
    blocks = [[model.layers[number] for number in each.layers] for each in sections]
    weights = [
        [array for _, array in tree_flatten([each.borrowed, *(b.parameters() for b in own)])]
        for each, own in zip(sections, blocks, strict=True)
    ]
    file_of = {key: name for name, headers in found.shards.items() for key in headers}
    return tuple(
        Segment(
            each.layers,
            sum(map(parameter_bytes, own)),
            sum(map(adapter_bytes, own)),
            {path: array.nbytes for path, array in each.borrowed.items()},
            join_groups(group for index in each.caches for group in groups[index]),
            frozenset(file_of[key] for key in keys),
        )
        for each, own, keys in zip(sections, blocks, find_inputs(weights, tensors), strict=True)
    )


def one_shard(
    model: nn.Module, config: dict[str, Any], ranks: int, measure: Callable[[nn.Module], ModelSpec]
) -> ModelSpec:
    """Every rank's is of the same size."""
    heads, kind = attention_heads(config), config["model_type"]
    kv_heads = lookup(config, "num_key_value_heads") or heads
    if not hasattr(model, "shard"):
        raise _refusal(f"mlx-lm cannot shard {kind} models")
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise _refusal(f"{heads} heads with {kv_heads} KV heads do not divide among {ranks} nodes")
    whole_bytes = max(array.nbytes for _, array in tree_flatten([*model.layers]))
    try:
        shard(model, 0, ranks)
        shape = measure(model)
    except Exception as error:  # whatever the model's own code raises at these sizes
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise _refusal(f"mlx-lm cannot shard this model {ranks} ways ({cause})") from None
    # A tensor is read whole, and then its slice is copied out.
    return replace(shape, heads=heads // ranks, load_bytes=shape.load_bytes + whole_bytes)


def _refusal(cause: str) -> SettingsError:
    return SettingsError(Problem("", "cluster.split", f"{cause}. Use pipeline."))
