"""Building a custom CUDA kernel from a body and one of the headers in this folder."""

import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx

Kernel = Callable[..., list[mx.array]]


def build(header: str, inputs: Sequence[str], outputs: Sequence[str], body: str) -> Kernel:
    """MLX copies and hashes the source on every launch, so comments and indents are left out."""
    texts = [(Path(__file__).parent / f"{name}.cuh").read_text() for name in ("primitives", header)]
    source = re.sub(r"^ +| *//.*", "", "".join(texts), flags=re.M)
    name = f"{header}_{zlib.crc32(body.encode()):x}"
    kernel: Kernel = mx.fast.cuda_kernel(name, list(inputs), list(outputs), body, header=source)
    return kernel


def is_bf16(dtype: mx.Dtype) -> str:
    return "true" if dtype == mx.bfloat16 else "false"
