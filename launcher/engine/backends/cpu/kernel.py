"""Call a C++ kernel, or replay a recorded graph, as a lazy MLX operation."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache

import mlx.core as mx

from launcher.hardware import kernel_build

# The numbers by which the C++ code knows the dtypes. Only outputs may be uint32.
FLOAT_TYPES = {mx.float32: 0, mx.bfloat16: 1, mx.float16: 2}
_OUTPUT_TYPES = {**FLOAT_TYPES, mx.uint32: 3}

Output = tuple[Sequence[int], mx.Dtype]  # a shape and a dtype


@cache
def library() -> ctypes.CDLL:
    """Return the kernels, compiling them if need be."""
    return ctypes.CDLL(str(kernel_build.build_kernels()))


@cache
def _primitive() -> ctypes.PyDLL:
    _check_object_layout()
    primitive = ctypes.PyDLL(str(kernel_build.build_primitive()))
    primitive.add_to_graph.argtypes = [ctypes.c_char_p, ctypes.py_object]
    primitive.make_placeholder.argtypes = [ctypes.py_object]
    primitive.record_tape.argtypes = primitive.replay_tape.argtypes = [ctypes.py_object] * 3
    return primitive


def load(num_threads: int) -> None:
    """Load the kernels and start their threads. Raise RuntimeError if they cannot be built."""
    try:
        _primitive()
        library().set_num_threads(num_threads)
    except OSError as error:
        raise RuntimeError(str(error)) from None


def num_threads() -> int:
    return int(library().get_num_threads())


class Kernel:
    """A kernel with its scalars and the shapes of its outputs. `kernel_for` caches them.

    The kernel gets its inputs in row-major order, whatever their strides. Their shapes and dtypes
    are not checked.
    """

    def __init__(
        self,
        name: str,
        scalars: Sequence[int | float],
        outputs: Sequence[Output],
        scratch_bytes: int = 0,
    ) -> None:
        address = ctypes.cast(getattr(library(), name), ctypes.c_void_p).value
        fields = [address, scratch_bytes, len(outputs), len(scalars)]
        for shape, dtype in outputs:
            fields += [_OUTPUT_TYPES[dtype], len(shape), *shape]
        layout = "".join("d" if isinstance(scalar, float) else "q" for scalar in scalars)
        self._call = struct.pack(f"{len(fields)}q{layout}", *fields, *scalars)
        self._output_numbers = range(len(outputs))
        self._add_to_graph = _primitive().add_to_graph

    def __call__(self, first: mx.array, *others: mx.array | None) -> list[mx.array]:
        """Return the lazy outputs. None reaches the kernel as a null pointer."""
        outputs = [first.__copy__() for _ in self._output_numbers]  # handles, to be overwritten
        self._add_to_graph(self._call, (first, *others, *outputs))
        return outputs


# A scalar must always be of the same Python type, since 1 and 1.0 are one key.
kernel_for = lru_cache(maxsize=4096)(Kernel)


def placeholder(like: mx.array) -> mx.array:
    """Return an input for a `Tape`: an array of this shape and dtype that cannot be evaluated."""
    array = like.__copy__()
    _primitive().make_placeholder(array)
    return array


class Tape:
    """The lazy graph from some placeholders to some outputs, as a function (see tape.h)."""

    def __init__(self, placeholders: Sequence[mx.array], outputs: Sequence[mx.array]) -> None:
        self._holder = mx.array(0)
        self._output_numbers = range(len(outputs))
        _primitive().record_tape(self._holder, tuple(placeholders), tuple(outputs))

    def __call__(self, inputs: Sequence[mx.array]) -> tuple[mx.array, ...]:
        """Return the lazy outputs. Only an input that goes straight to kernels may change shape."""
        outputs = tuple(self._holder.__copy__() for _ in self._output_numbers)
        _primitive().replay_tape(self._holder, tuple(inputs), outputs)
        return outputs


def _check_object_layout() -> None:
    """Raise unless an `mx.array` holds its C++ array where primitive.cpp looks for it.

    That array is a pointer to a description, which a copy shares and another array does not.
    """
    pointer_bytes = ctypes.sizeof(ctypes.c_void_p)

    def description_of(array: mx.array) -> int | None:
        offset = ctypes.c_int32.from_address(id(array) + 2 * pointer_bytes).value
        if not 2 * pointer_bytes < offset <= mx.array.__basicsize__ - 2 * pointer_bytes:
            return None
        return ctypes.c_void_p.from_address(id(array) + offset).value

    array, other = mx.array(0), mx.zeros(1)
    if not description_of(array) == description_of(array.__copy__()) != description_of(other):
        raise RuntimeError("this build of MLX lays out its Python objects in an unknown way")
