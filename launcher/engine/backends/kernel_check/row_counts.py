"""Check the CUDA matmuls at every number of rows that has a kernel or a tiling of its own.

A row's result does not depend on the other rows. So a module gets the rows of a checked call again,
repeated as often as needed, and the reference that they had then still holds.
"""

import math
from collections.abc import Callable, Iterable

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.linear import MAX_QUANTIZED_ROWS
from launcher.engine.backends.kernel_check.error_report import ErrorReport, attribute_failure
from launcher.engine.backends.kernel_check.matmul import CheckedCall, comparable

# For the GEMV, tiles of 8, 16, 24 and 32 rows, several tiles, and cuBLAS.
_ROW_COUNTS = (1, 7, 13, 21, 29, 100, MAX_QUANTIZED_ROWS + 1)
MAX_LOGIT_ROWS = 29  # for the output head, whose rows are as wide as the vocabulary
_BUSY_ROWS_PER_EXPERT = 8  # with a top-k of 4 or more, experts then take their largest tiles
_MIN_ROUTED_ROWS = 11  # enough that ties between experts affect only a minority
_SLICE_VALUES = 2**19  # of an output, that the host reads at once


def check(calls: Iterable[CheckedCall], fits: Callable[[int], bool]) -> None:
    """Raise FastPathFailed if a module is wrong at a number of rows that `fits` in memory."""
    for call in calls:
        if call.op.routes and len(call.expected) < _MIN_ROUTED_ROWS:
            continue
        busy_rows = max(_BUSY_ROWS_PER_EXPERT * call.num_experts + 1, _ROW_COUNTS[-1])
        # The largest comes first, since merged projections hold on to their last outputs.
        for num_rows in sorted({*_ROW_COUNTS, busy_rows}, reverse=True):
            if fits(num_rows) and (num_rows <= MAX_LOGIT_ROWS or not call.is_head):
                _check_rows(call, num_rows)


def _check_rows(call: CheckedCall, num_rows: int) -> None:
    """Run the module on `num_rows` rows at a time, until it has seen each distinct row."""
    op = call.op._replace(name=f"{call.op.name} with {num_rows} row{'s' * (num_rows > 1)}")
    # The period is no multiple of a tile's rows, or one tile could pass for another.
    period = len(call.expected) - (len(call.expected) % 8 == 0)
    num_copies = math.ceil(num_rows / period) + 1
    slice_rows = max(_SLICE_VALUES // call.expected[0].size, 1)
    inputs = [mx.concatenate([rows[:period]] * num_copies) for rows in call.inputs]
    report = ErrorReport()
    for first in range(0, period, num_rows):
        with attribute_failure(op):
            output = call.run(*(rows[first : first + num_rows] for rows in inputs))
            mx.eval(output)
        for start in range(0, num_rows, slice_rows):
            part = slice(start, start + slice_rows)
            expected = call.expected[(first + np.arange(num_rows)[part]) % period]
            report.add(op, comparable(call.module, output, part), expected)
    report.check()
