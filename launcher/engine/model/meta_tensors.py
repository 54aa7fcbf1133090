"""Lazy arrays in place of a checkpoint's tensors: they have shapes, and take no memory."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

import mlx.core as mx

from launcher.checkpoint import Headers
from launcher.engine.model.patching import patched

# As mx.load reads them. It keeps 8-bit floats as bytes, for `sanitize` to expand.
_DTYPES = {
    **{"F64": mx.float64, "F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16},
    **{f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": mx.bool_,
}


def lazy_tensors(headers: Headers) -> dict[str, mx.array]:
    """Return ones of each tensor's shape. Unlike zeros, they pass for scales and for signs."""
    return {
        k: mx.ones(shape, _DTYPES.get(dtype, mx.uint8)) for k, (dtype, shape) in headers.items()
    }


def lazy_shard(path: Path, headers: Headers) -> dict[str, mx.array]:
    """Return a file's own tensors, unread, or stand-ins if the file is not here.

    A family's `sanitize` may check the values of a few tensors, and then only those are read.
    """
    with suppress(RuntimeError, ValueError, KeyError):
        tensors = mx.load(str(path))
        return {key: tensors[key] for key in headers}
    return lazy_tensors(headers)


def never_evaluating() -> AbstractContextManager[None]:
    """Some models evaluate their weights while they are built."""
    return patched([mx], lambda *_: None, "eval")
