"""Projections that the portable backend has joined, against a corner of each one's own matrix."""

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    attribute_failure,
    to_host,
)
from launcher.engine.backends.kernel_check.matmul import reference_matmul
from launcher.engine.backends.portable.matmul import is_joined

_KEY = "fast.fused_projections"
_OUTPUTS = 64  # the last of a layer, where a fault in the joint would show


def compare(model: nn.Module, dtype: mx.Dtype, tally: ErrorReport) -> None:
    """One layer of each kind, for one row and for a few."""
    joined = [(path, layer) for path, layer in model.named_modules() if is_joined(layer)]
    kinds = {(path.rpartition(".")[2], layer.weight.shape): (path, layer) for path, layer in joined}
    for path, layer in kinds.values():
        inputs = layer.weight.shape[-1] * (32 / layer.bits if "scales" in layer else 1)
        for rows in (1, 3):
            x = mx.random.normal((rows, 1, round(inputs)), dtype, key=mx.random.key(rows))
            experts = [mx.zeros(rows, mx.uint32)] if layer.weight.ndim == 3 else []
            with attribute_failure(subject := CheckedOp(_KEY, path, rows)):
                mx.eval(output := layer(x, *experts)[..., -_OUTPUTS:])
            corner = (*[0] * len(experts), slice(-_OUTPUTS, None))
            tally.add(subject, to_host(output), to_host(reference_matmul(layer, x, corner)))
