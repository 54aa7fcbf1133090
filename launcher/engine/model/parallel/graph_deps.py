"""Which arrays a lazy result is computed from. MLX shows its graph only as Graphviz text."""

import io
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import mlx.core as mx

Key = TypeVar("Key", bound=Hashable)

_INPUT, _OUTPUT = re.compile(r'"(\w+)" -> \d+'), re.compile(r'\d+ -> "(\w+)"')


def find_inputs(
    results: Iterable[Sequence[mx.array]], among: Mapping[Key, mx.array]
) -> list[set[Key]]:
    """For each list of results, the nearest of these arrays on every path that leads to it."""
    text = io.StringIO()
    mx.export_to_dot(text, starts=_after(among.values()), ends=_after(map(_after, results)))
    # Calls of a compiled function share their operations' numbers, so only the order can tell.
    inputs: dict[str, list[str]] = defaultdict(list)
    for operation in text.getvalue().split("shape=rectangle"):
        inputs.update(dict.fromkeys(_OUTPUT.findall(operation), _INPUT.findall(operation)))
    keys: dict[str, list[Key]] = defaultdict(list)  # a tied weight has two
    for name, key in zip(inputs["starts"][1:], among, strict=True):
        keys[name].append(key)

    def search(end: str) -> set[Key]:
        seen, unvisited = {end}, [end]
        while unvisited:
            new = set(inputs[unvisited.pop()]) - seen
            seen |= new
            unvisited += (name for name in new if name not in keys)
        return {key for name in seen for key in keys.get(name, ())}

    return list(map(search, inputs["ends"][1:]))


def _after(arrays: Iterable[mx.array]) -> mx.array:
    """An operation whose inputs, from the second on, are these. That tells their names."""
    return mx.depends(mx.zeros(()), list(arrays))
