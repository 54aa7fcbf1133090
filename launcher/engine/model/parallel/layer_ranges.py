"""Find where a model can be cut into pipeline stages, by running it lazily. Nothing is computed.

A cut lies before a layer, and only that layer's input may cross it. So layers stay together if
they share a KV cache, or if one reads the tokens or an earlier layer's output.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.model import caches
from launcher.engine.model.mlx_lm_compat import make_prompt_cache
from launcher.engine.model.parallel.graph_deps import find_inputs
from launcher.engine.model.patching import patched

_TOKENS = -1  # the key of the model's input, among the keys of the layers' inputs


class Hidden(NamedTuple):
    """The shape and dtype of one token's hidden state between two layers."""

    shape: tuple[int, ...]
    dtype: mx.Dtype


@dataclass(frozen=True)
class LayerRange:
    """Layers that cannot be separated. The first range has the embedding, and the last the head."""

    layers: range
    caches: tuple[int, ...]  # indices into the model's flattened caches
    borrowed: dict[str, mx.array]  # the parameters that it uses outside its layers, by path
    takes: Hidden | None = None  # its input; None for the first range, which takes tokens
    extra_outputs: tuple[int | None, ...] = ()  # for each layer that returns a tuple, how many


class _LayerCall(NamedTuple):
    """What one layer was called with in the lazy run."""

    block: nn.Module
    hidden: mx.array  # the input that the model passed to the layer
    stand_in: mx.array  # what the layer ran on, so that the graph has a name for its input
    caches: list[int]
    extra_outputs: int | None


def find_layer_ranges(model: nn.Module) -> list[LayerRange]:
    """Divide the model's layers into the smallest ranges that pipeline stages can be made of."""
    tokens = mx.zeros((1, 2), mx.int32)
    blocks = list(model.layers)
    calls, logits, num_caches = _trace(model, tokens)
    parameters = dict(tree_flatten(model.parameters()))
    in_order = [id(call.block) for call in calls] == list(dict.fromkeys(map(id, blocks)))
    used_caches = {index for call in calls for index in call.caches}
    if not in_order or len(used_caches) < num_caches:  # the model cannot be cut
        return [LayerRange(range(len(blocks)), tuple(range(num_caches)), parameters)]
    inputs = {_TOKENS: tokens} | {number: call.stand_in for number, call in enumerate(calls)}
    results = [*([call.hidden] for call in calls), [logits]]
    embedding, *dependencies = find_inputs(results, inputs | parameters)
    dependencies[0] |= embedding
    uncuttable = set(_uncuttable(calls, dependencies))
    cuts = [
        number
        for number, call in enumerate(calls)
        if number not in uncuttable and _is_per_token(call, tokens)
    ]

    def layer_range(start: int, stop: int) -> LayerRange:
        inside = {
            id(array)
            for _, array in tree_flatten([block.parameters() for block in blocks[start:stop]])
        }
        paths = sorted(
            key for keys in dependencies[start:stop] for key in keys if isinstance(key, str)
        )
        first_input = calls[start].hidden
        return LayerRange(
            range(start, stop),
            tuple(sorted({index for call in calls[start:stop] for index in call.caches})),
            {path: parameters[path] for path in paths if id(parameters[path]) not in inside},
            Hidden(first_input.shape[2:], first_input.dtype) if start else None,
            tuple(call.extra_outputs for call in calls[start:stop]),
        )

    return [layer_range(*ends) for ends in pairwise(sorted({0, *cuts, len(calls)}))]


def _trace(model: nn.Module, tokens: mx.array) -> tuple[list[_LayerCall], mx.array, int]:
    """Run the model lazily. Return each layer's call, the logits, and the number of caches."""
    state = make_prompt_cache(model)
    calls = []
    indices = {id(cache): index for index, cache in enumerate(caches.flatten(state))}

    def record(call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], mx.array):
            return call(block, *args, **kwargs)
        # `+=` changes an array in place, so the model gets only copies of those recorded here.
        hidden = copy.copy(args[0])
        stand_in = mx.zeros_like(args[0])
        output = call(block, copy.copy(stand_in), *args[1:], **kwargs)
        argument_ids = map(id, caches.flatten([*args, *kwargs.values()]))
        cache_indices = [indices[key] for key in argument_ids if key in indices]
        extra = len(output) - 1 if isinstance(output, tuple) else None
        calls.append(_LayerCall(block, hidden, stand_in, cache_indices, extra))
        return output

    with patched(model.layers, record):
        return calls, model(copy.copy(tokens), cache=state), len(indices)


def _uncuttable(calls: list[_LayerCall], dependencies: list[set[Any]]) -> Iterator[int]:
    """Yield the layers before which a cut is impossible, as more than their input would cross."""
    first_user: dict[int, int] = {}
    for number, (call, keys) in enumerate(zip(calls, dependencies, strict=True)):
        earlier = [key for key in keys if isinstance(key, int)]
        earlier += [first_user.setdefault(index, number) for index in call.caches]
        yield from range(min(earlier, default=number) + 1, number + 1)


def _is_per_token(call: _LayerCall, tokens: mx.array) -> bool:
    """Return whether a layer's input is floating-point hidden state with one entry per token."""
    hidden = call.hidden
    return hidden.shape[:2] == tokens.shape and mx.issubdtype(hidden.dtype, mx.floating)
