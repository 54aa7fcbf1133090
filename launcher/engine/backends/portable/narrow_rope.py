"""Keep MLX's CUDA kernel for RoPE from failing on packed tokens with few rotated dimensions.

MLX gives the kernel blocks of up to 1,024 threads over (rotated pairs, tokens, rows). CUDA allows
only 64 along the last of those. So one token of under 16 pairs fails with "invalid argument" once a
pass has about 128 rows, as a packed prefill does.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx

from launcher.engine.model.patching import patch

_MIN_THREADS = 16  # over the pairs and tokens, which leaves at most 64 for the rows
_MAX_ROW_THREADS = 64


@cache
def fix_narrow_rope() -> None:
    """Patch `mx.fast.rope`, once for the process."""
    patch(mx.fast, _rope, "rope")


def _rope(call: Callable[..., mx.array], x: mx.array, dims: int, **options: Any) -> mx.array:
    """Repeat a lone token until it fills enough threads, and keep the first copy's result."""
    pair_threads = 1 << (dims // 2).bit_length() - 1
    num_copies = _MIN_THREADS // pair_threads
    if num_copies < 2 or x.shape[-2] > 1 or x.size <= _MAX_ROW_THREADS * x.shape[-1]:
        return call(x, dims, **options)
    return call(mx.repeat(x, num_copies, axis=-2), dims, **options)[..., :1, :]
