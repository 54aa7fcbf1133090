"""Check the portable backend's merged projections against a corner of each layer's own matrix."""

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    attribute_failure,
    to_host,
)
from launcher.engine.backends.kernel_check.matmul import reference_matmul
from launcher.engine.backends.portable.matmul import is_merged

_KEY = "fast.fused_projections"
_NUM_OUTPUTS = 64  # a layer's last outputs are compared, since a wrong split would show there


def compare(model: nn.Module, dtype: mx.Dtype, report: ErrorReport) -> None:
    """Compare one merged layer of each name and shape, on one row and on three."""
    merged = [(path, layer) for path, layer in model.named_modules() if is_merged(layer)]
    samples = {
        (path.rpartition(".")[2], layer.weight.shape): (path, layer) for path, layer in merged
    }
    for path, layer in samples.values():
        input_width = layer.weight.shape[-1] * (32 / layer.bits if "scales" in layer else 1)
        for num_rows in (1, 3):
            x = mx.random.normal(
                (num_rows, 1, round(input_width)), dtype, key=mx.random.key(num_rows)
            )
            experts = [mx.zeros(num_rows, mx.uint32)] if layer.weight.ndim == 3 else []
            op = CheckedOp(_KEY, path, num_rows)
            with attribute_failure(op):
                output = layer(x, *experts)[..., -_NUM_OUTPUTS:]
                mx.eval(output)
            corner = (*[0] * len(experts), slice(-_NUM_OUTPUTS, None))
            report.add(op, to_host(output), to_host(reference_matmul(layer, x, corner)))
