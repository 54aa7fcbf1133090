"""What a step computes, as a list of operations. Nothing is evaluated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Dimensions, Kernel

Shape = tuple[int, ...]
Step = Callable[..., mx.array]


class Unsupported(Exception):
    """A step cannot be replayed. The message completes "because ..."."""


class Tensor(NamedTuple):
    name: str
    shape: Shape
    dtype: mx.Dtype


class Operation(NamedTuple):
    """One of MLX's primitives, with the arguments of its `state()`, or one of `_StandIns`."""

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

    def giving(self, shape: Shape, *arguments: Any) -> "Operation":
        """For a rule that is built from others."""
        return Operation(self.name, arguments, (), [Tensor("", shape, self.dtype)])


@dataclass
class Trace:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    constants: dict[str, mx.array] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


def trace(step: Step, arrays: Sequence[mx.array]) -> Trace:
    result, stand_ins = Trace(), _StandIns()

    def collect(entry: dict[str, Any]) -> None:
        inputs, outputs = ([Tensor(*t) for t in entry.get(k, ())] for k in ("inputs", "outputs"))
        if entry["type"] == "primitive":
            operation = Operation(entry["name"], entry["arguments"], inputs, outputs)
            result.operations += stand_ins.restore(operation)
        else:
            result.inputs += inputs
            result.outputs += outputs
            result.constants.update(entry.get("constants", ()))

    try:
        with stand_ins.installed():
            mx.export_function(collect, step, *arrays)
    except ValueError as error:
        raise Unsupported(f"MLX cannot trace it: {error}") from error
    return result


@contextmanager
def replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _StandIns:
    """Calls that MLX cannot export, or exports differently on each device.

    Each leaves a `Depends` in the trace, with its outputs' shapes first, then its arrays, and last
    a complex tag whose length is the call's number. So a trace is the same with and without a GPU.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[str, Sequence[Any]]] = []
        self._launches = count()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for owner, name, stand_in in (
                (Kernel, "__call__", lambda *args, **kwargs: self._kernel(*args, **kwargs)),
                (mx, "contiguous", lambda array, *_, **__: array),
                (mx, "dequantize", self._dequantize),
                (mx.fast, "rms_norm", self._rms_norm),
                (mx.fast, "rope", self._rope),
                (mx.fast, "layer_norm", partial(mx.fast.layer_norm, stream=mx.cpu)),  # in parts
            ):
                undo.enter_context(replaced(owner, name, stand_in))
            yield

    def restore(self, operation: Operation) -> list[Operation]:
        if operation.name == "Broadcast" and operation.dtype == mx.complex64:
            return []
        if operation.name != "Depends" or operation.inputs[-1].dtype != mx.complex64:
            return [operation]
        *inputs, tag = operation.inputs[len(operation.outputs) :]
        return [Operation(*self._calls[tag.shape[0] - 1], inputs, operation.outputs)]

    def _mark(
        self,
        name: str,
        arguments: Sequence[Any],
        inputs: Sequence[mx.array | None],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
    ) -> list[mx.array]:
        self._calls.append((name, arguments))
        tag = mx.broadcast_to(_zero(mx.complex64), (len(self._calls),))
        outputs = [mx.broadcast_to(_zero(d), s) for s, d in zip(shapes, dtypes, strict=True)]
        return list(mx.depends(outputs, [*(array for array in inputs if array is not None), tag]))

    def _kernel(
        self,
        kernel: Kernel,
        inputs: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[mx.Dtype],
        scalars: Sequence[int],
        blocks: Dimensions,
    ) -> list[mx.array]:
        arguments = kernel, tuple(scalars), blocks, next(self._launches)
        return self._mark("Kernel", arguments, inputs, shapes, dtypes)

    def _rms_norm(self, x: mx.array, weight: mx.array | None, eps: float, **_: Any) -> mx.array:
        dtype = x.dtype if weight is None else mx.result_type(x, weight)
        return self._mark("RMSNorm", (eps,), (x, weight), [x.shape], [dtype])[0]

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
        return self._mark("RoPE", (dims, traditional, base, scale), inputs, [a.shape], [a.dtype])[0]

    def _dequantize(
        self,
        w: mx.array,
        scales: mx.array,
        biases: mx.array | None = None,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        **rest: Any,
    ) -> mx.array:
        if rest.get("global_scale") is not None or bits is None:
            raise Unsupported(f"it expands {mode} weights with a global scale or an unstated width")
        shape = (*w.shape[:-1], w.shape[-1] * 32 // bits)
        dtype = rest.get("dtype") or (scales.dtype if mode == "affine" else mx.bfloat16)
        return self._mark("Dequantize", (mode, bits), (w, scales, biases), [shape], [dtype])[0]


@cache
def _zero(dtype: mx.Dtype) -> mx.array:
    return mx.array(0, dtype)
