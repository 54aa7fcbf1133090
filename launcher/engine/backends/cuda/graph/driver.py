"""Build and launch CUDA graphs through the driver's C API, on the stream that MLX computes on."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np

from launcher.engine.backends.cuda import context
from launcher.engine.backends.cuda.graph.tracing import Unsupported
from launcher.engine.backends.cuda.kernel import (
    Dimensions,
    Kernel,
    architecture,
    compile_all,
    loaded_library,
)

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_EVENT_DISABLE_TIMING = 2
_ASYNCHRONOUS_BYTES = 64 * 1024  # a larger copy from pageable memory may block on the stream
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: from_port, to_port, type

_THREAD = threading.local()


class KernelNode(NamedTuple):
    """One launch in a graph: a kernel, its array addresses, its int arguments and its grid."""

    kernel: Kernel
    addresses: Sequence[int]
    scalars: Sequence[int]
    blocks: Dimensions


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class _Device(ctypes.Structure):
    """MLX's C++ `Device`."""

    _fields_ = (("type", ctypes.c_int), ("index", ctypes.c_int))


class _Stream(ctypes.Structure):
    """MLX's C++ `Stream`."""

    _fields_ = (("index", ctypes.c_int), ("device", _Device))


class Graph:
    """An executable CUDA graph that runs kernels one after another.

    From compute capability 9.0, the edges use programmatic dependent launch: a kernel starts while
    the previous one runs, and blocks in `wait_for_inputs`.
    """

    def __init__(self, nodes: Sequence[KernelNode]) -> None:
        compile_all(node.kernel for node in nodes)
        stream = _stream()
        graph = c_void_p()
        self._handle = c_void_p()
        _call("cuGraphCreate", byref(graph), 0)
        try:
            node_handles = [_add(graph, node) for node in nodes]
            if num_edges := len(node_handles[1:]):
                edge_ends = [
                    (c_void_p * num_edges)(*handles)
                    for handles in (node_handles[:-1], node_handles[1:])
                ]
                can_overlap = int(architecture().removeprefix("sm_")) >= 90
                edge_data = _PROGRAMMATIC_EDGE * num_edges if can_overlap else None
                _call(
                    "cuGraphAddDependencies_v2", graph, *edge_ends, edge_data, c_size_t(num_edges)
                )
            _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_uint64(0))
        finally:
            _call("cuGraphDestroy", graph)
        weakref.finalize(self, context.library().cuGraphExecDestroy, self._handle).atexit = False
        _call("cuGraphUpload", self._handle, stream)

    def launch(self) -> None:
        _call("cuGraphLaunch", self._handle, _stream())


class Event:
    """A point in the stream that the host can wait for, without waiting for the work after it."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        _call("cuEventCreate", byref(self._handle), _EVENT_DISABLE_TIMING)
        weakref.finalize(self, context.library().cuEventDestroy_v2, self._handle).atexit = False

    def record(self) -> None:
        _call("cuEventRecord", self._handle, _stream())

    def wait(self) -> None:
        _call("cuEventSynchronize", self._handle)


def upload(table: np.ndarray, address: int) -> None:
    """Copy a host array to a device address, in stream order.

    The driver has taken its own copy of the bytes by the time this returns.
    """
    data = table.tobytes()
    stream = _stream()
    for start in range(0, len(data), _ASYNCHRONOUS_BYTES):
        piece = data[start : start + _ASYNCHRONOUS_BYTES]
        _call(
            "cuMemcpyHtoDAsync_v2", c_uint64(address + start), piece, c_size_t(len(piece)), stream
        )


def download(address: int, nbytes: int) -> np.ndarray:
    """Copy bytes from a device address to the host, in stream order, and wait for them."""
    data = np.empty(nbytes, np.uint8)
    stream = _stream()
    target = c_void_p(data.ctypes.data)
    _call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), c_size_t(nbytes), stream)
    _call("cuStreamSynchronize", stream)
    return data


def _add(graph: c_void_p, node: KernelNode) -> c_void_p:
    """Add a kernel node to `graph`, and return the node's handle."""
    # Every argument gets 8 bytes, and an int is read from the low four.
    values = np.array([*node.addresses, *node.scalars], np.int64)
    arguments = values.ctypes.data + 8 * np.arange(len(values))
    kernel = node.kernel
    handle = c_void_p()
    sizes = tuple(node.blocks), (kernel.threads, 1, 1), kernel.shared_bytes
    parameters = _NodeParameters(_function(kernel), *sizes, arguments.ctypes.data)
    _call("cuGraphAddKernelNode_v2", byref(handle), graph, None, c_size_t(0), byref(parameters))
    return handle


@cache
def _function(kernel: Kernel) -> c_void_p:
    """Load a kernel's cubin, and return its CUfunction."""
    name, binary = kernel.compiled()
    module = c_void_p()
    function = c_void_p()
    _call("cuModuleLoadData", byref(module), binary)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    if kernel.shared_bytes:
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes)
    return function


def _stream() -> c_void_p:
    """Return the CUDA stream that MLX computes on in this thread."""
    if not hasattr(_THREAD, "stream"):
        _THREAD.stream = _find_stream()
    stream: c_void_p = _THREAD.stream
    return stream


def _find_stream() -> c_void_p:
    """Look up the stream of MLX's default GPU stream, which the engine never replaces.

    MLX exposes it only to C++ extensions, as `get_command_encoder(stream).stream()`. In
    mlx/backend/cuda/device.h, an encoder's first field is its device and its second is the stream.
    The first is checked, to notice a change of that layout.
    """
    default_stream, encoder_of, device_of = _mlx_functions()
    device, stream = encoder_of(default_stream(_Device(type=1, index=0))).contents
    if device != device_of(0):
        raise Unsupported("this version of MLX keeps its stream elsewhere")
    return c_void_p(stream)


@cache
def _mlx_functions() -> tuple["ctypes._NamedFuncPointer", ...]:
    """Find `default_stream`, `cu::get_command_encoder` and `cu::device` in libmlx."""
    mlx = loaded_library("libmlx.so")
    try:
        default_stream = mlx["_ZN3mlx4core14default_streamENS0_6DeviceE"]
        encoder_of = mlx["_ZN3mlx4core2cu19get_command_encoderENS0_6StreamE"]
        device_of = mlx["_ZN3mlx4core2cu6deviceEi"]
    except AttributeError as error:
        raise Unsupported("this version of MLX does not export its stream") from error
    default_stream.restype = _Stream
    device_of.restype = c_void_p
    encoder_of.restype = ctypes.POINTER(c_void_p * 2)
    return default_stream, encoder_of, device_of


def _call(name: str, *arguments: object) -> None:
    """Call a driver function, and raise DriverError if it fails."""
    context.check(getattr(context.library(), name)(*arguments), name)
