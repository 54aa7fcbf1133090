"""Trace a step into a list of operations, with `mx.export_function`. Nothing is evaluated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.graph.host_call import HostCall
from launcher.engine.backends.cuda.kernel import Dimensions, Kernel

Shape = tuple[int, ...]
Step = Callable[..., mx.array]


class Unsupported(Exception):
    """A step cannot be captured as a graph. The message completes the sentence "because ..."."""


class Tensor(NamedTuple):
    """An array in a trace, identified by the name that MLX gave it."""

    name: str
    shape: Shape
    dtype: mx.Dtype


class Operation(NamedTuple):
    """An MLX primitive, or a call that `_Placeholders` recorded.

    A primitive's `arguments` are those of its C++ `state()`, in that order.
    """

    name: str
    arguments: Sequence[Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.outputs[0].dtype

    def with_output(self, shape: Shape, *arguments: Any) -> "Operation":
        """Return a stand-in with another shape and arguments, to lower this one in parts."""
        return Operation(self.name, arguments, (), [Tensor("", shape, self.dtype)])


@dataclass
class Trace:
    """A step's operations in execution order. `constants` are the arrays that it closes over."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    constants: dict[str, mx.array] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


def trace(step: Step, arrays: Sequence[mx.array]) -> Trace:
    """Trace `step` on arguments that have the shapes and dtypes of `arrays`."""
    result = Trace()
    placeholders = _Placeholders()

    def collect(entry: dict[str, Any]) -> None:
        inputs = [Tensor(*fields) for fields in entry.get("inputs", ())]
        outputs = [Tensor(*fields) for fields in entry.get("outputs", ())]
        if entry["type"] == "primitive":
            operation = Operation(entry["name"], entry["arguments"], inputs, outputs)
            result.operations += placeholders.restore(operation)
        else:
            result.inputs += inputs
            result.outputs += outputs
            result.constants.update(entry.get("constants", ()))

    try:
        with placeholders.installed():
            mx.export_function(collect, step, *arrays)
    except ValueError as error:
        raise Unsupported(f"MLX cannot trace it: {error}") from error
    return result


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of `owner` temporarily."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Placeholders:
    """Records the calls that MLX cannot export, or exports differently on each device.

    While tracing, each such call leaves a `Depends` primitive as a placeholder. Its inputs are
    dummies with the shapes of the call's outputs, then the call's input arrays, and last a
    complex64 tag whose length is the call's number. A trace is therefore the same with and without
    a GPU.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[str, Sequence[Any]]] = []
        self._launch_numbers = count()  # the order of the kernel calls, which tracing may change

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the functions whose calls are recorded."""
        with ExitStack() as undo:
            for owner, name, replacement in (
                (Kernel, "__call__", lambda *args, **kwargs: self._kernel(*args, **kwargs)),
                (HostCall, "__call__", lambda *args: self._kernel(*args)),
                (mx, "contiguous", lambda array, *_, **__: array),  # lowering chooses the layouts
                (mx, "dequantize", self._dequantize),
                (mx.fast, "rms_norm", self._rms_norm),
                (mx.fast, "rope", self._rope),
                # On the CPU stream, MLX decomposes layer_norm into simpler primitives.
                (mx.fast, "layer_norm", partial(mx.fast.layer_norm, stream=mx.cpu)),
            ):
                undo.enter_context(replaced(owner, name, replacement))
            yield

    def restore(self, operation: Operation) -> list[Operation]:
        """Turn a placeholder back into its call, drop a tag, and keep any other operation."""
        if operation.name == "Broadcast" and operation.dtype == mx.complex64:
            return []
        if operation.name != "Depends" or operation.inputs[-1].dtype != mx.complex64:
            return [operation]
        *inputs, tag = operation.inputs[len(operation.outputs) :]
        name, arguments = self._calls[tag.shape[0] - 1]
        return [Operation(name, arguments, inputs, operation.outputs)]

    def _record(
        self,
        name: str,
        arguments: Sequence[Any],
        inputs: Sequence[mx.array | None],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
    ) -> list[mx.array]:
        """Record a call, and return placeholder outputs that depend on its inputs."""
        self._calls.append((name, arguments))
        tag = mx.broadcast_to(_zero(mx.complex64), (len(self._calls),))
        outputs = [
            mx.broadcast_to(_zero(dtype), shape)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        return list(mx.depends(outputs, [*(array for array in inputs if array is not None), tag]))

    def _kernel(
        self,
        kernel: Kernel | HostCall,
        inputs: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int],
        blocks: Dimensions,
    ) -> list[mx.array]:
        arguments = kernel, tuple(scalars), blocks, next(self._launch_numbers)
        return self._record("Kernel", arguments, inputs, shapes, dtypes)

    def _rms_norm(self, x: mx.array, weight: mx.array | None, eps: float, **_: Any) -> mx.array:
        dtype = x.dtype if weight is None else mx.result_type(x, weight)
        return self._record("RMSNorm", (eps,), (x, weight), [x.shape], [dtype])[0]

    def _rope(
        self,
        a: mx.array,
        dims: int,
        *,
        traditional: bool,
        base: float | None,
        scale: float,
        offset: int | mx.array,
        freqs: mx.array | None = None,
        **_: Any,
    ) -> mx.array:
        inputs = (a, offset if isinstance(offset, mx.array) else mx.array(offset), freqs)
        return self._record("RoPE", (dims, traditional, base, scale), inputs, [a.shape], [a.dtype])[
            0
        ]

    def _dequantize(
        self,
        w: mx.array,
        scales: mx.array,
        biases: mx.array | None = None,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        **options: Any,
    ) -> mx.array:
        if options.get("global_scale") is not None or bits is None:
            raise Unsupported(
                f"it dequantizes {mode} weights with a global scale or without `bits`"
            )
        shape = (*w.shape[:-1], w.shape[-1] * 32 // bits)
        dtype = options.get("dtype") or (scales.dtype if mode == "affine" else mx.bfloat16)
        return self._record("Dequantize", (mode, bits), (w, scales, biases), [shape], [dtype])[0]


@cache
def _zero(dtype: mx.Dtype) -> mx.array:
    return mx.array(0, dtype)
