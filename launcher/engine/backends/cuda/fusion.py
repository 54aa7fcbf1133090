"""Merge linear layers that share an input, such as q, k and v, into one kernel launch."""

import mlx.nn as nn

from launcher.engine.backends.cuda.formats import Format
from launcher.engine.backends.cuda.linear import LINEARS, matrix_of
from launcher.engine.backends.cuda.matmul import Matmul
from launcher.engine.model.merged_linear import MergedLinear, find_siblings
from launcher.engine.model.patching import set_private_attr


def fuse_projections(model: nn.Module) -> None:
    """Give each group of sibling layers one matmul, which takes their weights without a copy."""
    for group in find_siblings(model, _format_of):
        siblings = MergedLinear(group, Matmul([layer._matrix for layer in group]))
        for layer in group:
            set_private_attr(layer, "_siblings", siblings)


def _format_of(layer: nn.Module) -> Format | None:
    """Return the weight format of a linear layer that runs on the kernels, else None."""
    matrix = matrix_of(layer) if isinstance(layer, LINEARS) else None
    return matrix.format if matrix else None
