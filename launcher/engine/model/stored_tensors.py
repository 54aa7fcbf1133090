"""Find the weights that a model takes from its files unchanged, which a backend can read itself."""

import io
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from launcher.checkpoint.files import read_byte_ranges

_OPERATION = re.compile(r'label ?="(\w+)"')

_origins: dict[int, tuple[Path, str]] = {}  # the file and the key of a live array, by its id


class StoredTensor(NamedTuple):
    """A tensor, and where its bytes lie."""

    path: Path
    byte_range: range
    shape: tuple[int, ...]
    dtype: mx.Dtype


# Returns the tensors of all groups, in order. It allocates a group only once it has taken it.
TensorReader = Callable[[Iterable[Sequence[StoredTensor]]], list[mx.array]]


def open_file(path: Path) -> dict[str, mx.array]:
    """Return a safetensors file's tensors, unread, and remember where they come from."""
    tensors: dict[str, mx.array] = mx.load(str(path))
    for key, array in tensors.items():
        _origins[id(array)] = path, key
        weakref.finalize(array, _origins.pop, id(array))
    return tensors


def find_stored(arrays: Iterable[mx.array]) -> dict[int, StoredTensor]:
    """Return the tensor of each array that is still as `open_file` gave it, by the array's id."""
    byte_ranges = cache(read_byte_ranges)
    stored = {}
    for array in arrays:
        if id(array) in _origins and is_unread(array):
            path, key = _origins[id(array)]
            byte_range = byte_ranges(path)[key]
            if len(byte_range) == array.nbytes:
                stored[id(array)] = StoredTensor(path, byte_range, array.shape, array.dtype)
    return stored


def is_unread(array: mx.array) -> bool:
    """Return whether the array's whole graph is a read. `array += 1` keeps the Python object."""
    text = io.StringIO()
    mx.export_to_dot(text, array)
    return _OPERATION.findall(text.getvalue()) == ["Load"]
