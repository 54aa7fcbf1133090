"""Where a model can be cut, found by running it lazily. Nothing is computed.

A cut lies before a layer. Only that layer's input may cross it, so layers that share keys, or that
read the tokens or an earlier layer's output, stay together.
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

_TOKENS = -1  # in place of a layer's number


class Hidden(NamedTuple):
    """One token's state between two layers."""

    shape: tuple[int, ...]
    dtype: mx.Dtype


@dataclass(frozen=True)
class LayerRange:
    """Layers with no cut between them. The first has the embedding too, and the last the head."""

    layers: range
    caches: tuple[int, ...]  # among the model's, flattened
    borrowed: dict[str, mx.array]  # the parameters that it uses outside its layers, by path
    takes: Hidden | None = None  # None for tokens
    extra_outputs: tuple[int | None, ...] = ()  # of each layer, where it returns a tuple


class _Call(NamedTuple):
    block: nn.Module
    given: mx.array
    stand_in: mx.array  # what the layer ran on, so that the graph has a name for its input
    caches: list[int]
    extra_outputs: int | None


def find_layer_ranges(model: nn.Module) -> list[LayerRange]:
    tokens, blocks = mx.zeros((1, 2), mx.int32), list(model.layers)
    calls, logits, count = _run(model, tokens)
    parameters = dict(tree_flatten(model.parameters()))
    in_order = [id(call.block) for call in calls] == list(dict.fromkeys(map(id, blocks)))
    if not in_order or len({index for call in calls for index in call.caches}) < count:
        return [LayerRange(range(len(blocks)), tuple(range(count)), parameters)]
    inputs = {_TOKENS: tokens} | {n: call.stand_in for n, call in enumerate(calls)}
    results = [*([call.given] for call in calls), [logits]]
    embedding, *used = find_inputs(results, inputs | parameters)
    used[0] |= embedding
    joined = set(_joined(calls, used))
    cuts = [n for n, call in enumerate(calls) if n not in joined and _is_per_token(call, tokens)]

    def section(start: int, stop: int) -> LayerRange:
        own = {id(array) for _, array in tree_flatten([b.parameters() for b in blocks[start:stop]])}
        paths = sorted(key for keys in used[start:stop] for key in keys if isinstance(key, str))
        first = calls[start].given
        return LayerRange(
            range(start, stop),
            tuple(sorted({index for call in calls[start:stop] for index in call.caches})),
            {path: parameters[path] for path in paths if id(parameters[path]) not in own},
            Hidden(first.shape[2:], first.dtype) if start else None,
            tuple(call.extra_outputs for call in calls[start:stop]),
        )

    return [section(*ends) for ends in pairwise(sorted({0, *cuts, len(calls)}))]


def _run(model: nn.Module, tokens: mx.array) -> tuple[list[_Call], mx.array, int]:
    """Each layer's call, the logits, and the number of caches."""
    state, calls = make_prompt_cache(model), []
    indices = {id(cache): index for index, cache in enumerate(caches.flatten(state))}

    def note(call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], mx.array):
            return call(block, *args, **kwargs)
        # `+=` changes an array in place, so the model gets none that is kept here.
        given, stand_in = copy.copy(args[0]), mx.zeros_like(args[0])
        output = call(block, copy.copy(stand_in), *args[1:], **kwargs)
        others = map(id, caches.flatten([*args, *kwargs.values()]))
        own = [indices[each] for each in others if each in indices]
        extra = len(output) - 1 if isinstance(output, tuple) else None
        calls.append(_Call(block, given, stand_in, own, extra))
        return output

    with patched(model.layers, note):
        return calls, model(copy.copy(tokens), cache=state), len(indices)


def _joined(calls: list[_Call], used: list[set[Any]]) -> Iterator[int]:
    """The layers before which something else would cross a cut."""
    first_user: dict[int, int] = {}
    for number, (call, keys) in enumerate(zip(calls, used, strict=True)):
        earlier = [key for key in keys if isinstance(key, int)]
        earlier += [first_user.setdefault(index, number) for index in call.caches]
        yield from range(min(earlier, default=number) + 1, number + 1)


def _is_per_token(call: _Call, tokens: mx.array) -> bool:
    given = call.given
    return given.shape[:2] == tokens.shape and mx.issubdtype(given.dtype, mx.floating)
