"""Meta tensors: lazy arrays with the shapes of a checkpoint's tensors, which take no memory."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

import mlx.core as mx

from launcher.checkpoint import Headers
from launcher.engine.model.patching import patched

# The dtypes that mx.load gives. It loads 8-bit floats as bytes, for `sanitize` to convert.
_DTYPES = {
    **{"F64": mx.float64, "F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16},
    **{f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": mx.bool_,
}


def lazy_tensors(headers: Headers) -> dict[str, mx.array]:
    """Return lazy ones of each tensor's shape. Unlike zeros, ones are valid scales and signs."""
    return {
        key: mx.ones(shape, _DTYPES.get(dtype, mx.uint8)) for key, (dtype, shape) in headers.items()
    }


def lazy_shard(path: Path, headers: Headers) -> dict[str, mx.array]:
    """Return a file's real tensors, unread, or meta tensors if the file is not on this machine.

    A family's `sanitize` may check the values of a few tensors, and then only those are read.
    """
    with suppress(RuntimeError, ValueError, KeyError):
        tensors = mx.load(str(path))
        return {key: tensors[key] for key in headers}
    return lazy_tensors(headers)


def never_evaluating() -> AbstractContextManager[None]:
    """Make `mx.eval` do nothing, since some models evaluate their weights as they are built."""
    return patched([mx], lambda *_: None, "eval")
