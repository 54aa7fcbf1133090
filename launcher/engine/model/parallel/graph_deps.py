"""Find the arrays that a lazy result depends on. MLX exposes its graph only as Graphviz text."""

import io
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import mlx.core as mx

Key = TypeVar("Key", bound=Hashable)

_INPUT = re.compile(r'"(\w+)" -> \d+')
_OUTPUT = re.compile(r'\d+ -> "(\w+)"')


def find_inputs(
    results: Iterable[Sequence[mx.array]], candidates: Mapping[Key, mx.array]
) -> list[set[Key]]:
    """For each list of results, return the keys of the candidates that it is computed from.

    The search stops at the first candidate on each path back through the graph.
    """
    text = io.StringIO()
    mx.export_to_dot(
        text,
        starts=_depending_on(candidates.values()),
        ends=_depending_on(map(_depending_on, results)),
    )
    # Calls of a compiled function share their operations' numbers, so operations are told apart
    # by their order in the text.
    inputs: dict[str, list[str]] = defaultdict(list)
    for operation in text.getvalue().split("shape=rectangle"):
        inputs.update(dict.fromkeys(_OUTPUT.findall(operation), _INPUT.findall(operation)))
    keys: dict[str, list[Key]] = defaultdict(list)  # a tied weight has two keys
    for name, key in zip(inputs["starts"][1:], candidates, strict=True):
        keys[name].append(key)

    def search(end: str) -> set[Key]:
        seen = {end}
        unvisited = [end]
        while unvisited:
            new = set(inputs[unvisited.pop()]) - seen
            seen |= new
            unvisited += (name for name in new if name not in keys)
        return {key for name in seen for key in keys.get(name, ())}

    return list(map(search, inputs["ends"][1:]))


def _depending_on(arrays: Iterable[mx.array]) -> mx.array:
    """Make an operation whose inputs after the first are these arrays, to learn their names."""
    return mx.depends(mx.zeros(()), list(arrays))
