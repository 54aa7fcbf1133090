"""Launching the matrix products of linear.cuh and matvec.cuh."""

from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda import tiling
from launcher.engine.backends.cuda.activations import GatedActivation
from launcher.engine.backends.cuda.formats import FIELDS, Format, Matrix
from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.backends.cuda.matvec import MatvecTiling, matvec_tiling
from launcher.engine.backends.cuda.moe_router import ExpertGroups
from launcher.engine.backends.cuda.tiling import Tiling

_Parts = tuple[tuple[int, tuple[str, ...]], ...]  # each matrix's outputs, and its arrays' names


class Matmul:
    """One launch that multiplies an input by matrices that join. A gate makes one result of two."""

    def __init__(self, matrices: Sequence[Matrix], gate: GatedActivation | None = None) -> None:
        self.format, self.inputs, self._gate = matrices[0].format, matrices[0].inputs, gate
        self._parts = tuple((matrix.outputs, tuple(matrix.arrays)) for matrix in matrices)
        self._arrays = [array for matrix in matrices for array in matrix.arrays.values()]
        self.widths = [matrix.outputs for matrix in matrices][: 1 if gate else None]
        self._weight_rows = sum(matrix.outputs for matrix in matrices)
        self._steps = -(-self.inputs // self.format.step)
        self._matvec = matvec_tiling(self.format, self.inputs, self.widths, 2 if gate else 1)

    def __call__(self, x: mx.array) -> list[mx.array]:
        rows, dtype = self._rows(x), self.format.dtype
        if rows == 1 and self._matvec:
            return self._multiply_one_row(x, self._matvec)
        tiles, splits = tiling.for_dense(rows, self._weight_rows, self._steps, not self._gate)
        tiles = tiling.fit_to_device(tiles, self.format)
        kernel = _generate(self.format, self.inputs, self._parts, self._gate, tiles, splits, None)
        parts, stored = ((splits,), mx.float32) if splits > 1 else ((), dtype)
        outputs = kernel(
            [x, *self._arrays],
            [(*x.shape[:-1], *parts, width) for width in self.widths],
            [stored] * len(self.widths),
            [rows],
            (-(-rows // tiles.rows), self._blocks_across(tiles), splits),
        )
        return [y.sum(-2).astype(dtype) for y in outputs] if splits > 1 else outputs

    def by_expert(self, x: mx.array, batches: ExpertGroups) -> mx.array:
        """A result for each choice. `x` has a row for each, or one for each token's choices."""
        choices = batches.choices
        tiles = tiling.fit_to_device(tiling.for_experts(batches.rows, self._steps), self.format)
        fan = choices.size // self._rows(x)
        kernel = _generate(self.format, self.inputs, self._parts, self._gate, tiles, 1, fan)
        return kernel(
            [x, batches.table, *self._arrays],
            [(*choices.shape, self.widths[0])],
            [self.format.dtype],
            [],
            (self._blocks_across(tiles), len(batches.table), 1),
        )[0]

    def takes(self, x: mx.array) -> bool:
        return bool(x.size and x.dtype == self.format.dtype)

    def _multiply_one_row(self, x: mx.array, tiles: MatvecTiling) -> list[mx.array]:
        kernel = _generate_matvec(self.format, self.inputs, self._parts, self._gate, tiles)
        return kernel(
            [x, *self._arrays],
            [(*x.shape[:-1], width) for width in self.widths],
            [self.format.dtype] * len(self.widths),
            [],
            (tiles.blocks(self.widths), 1, 1),
        )

    def _rows(self, x: mx.array) -> int:
        if x.shape[-1] != self.inputs:  # the kernel would run past the arrays' ends
            raise ValueError(f"A matrix with {self.inputs} inputs was given {x.shape}.")
        return int(x.size // self.inputs)

    def _blocks_across(self, tiles: Tiling) -> int:
        outputs = tiles.weight_rows // (2 if self._gate else 1)
        return sum(-(-width // outputs) for width in self.widths)


@cache
def _generate(
    form: Format,
    inputs: int,
    parts: _Parts,
    gate: GatedActivation | None,
    tiles: Tiling,
    splits: int,
    fan: int | None,
) -> Kernel:
    """Only experts have a `fan`."""
    joined, shared_bytes = 2 if gate else 1, tiles.shared_bytes(form)
    ragged = any(outputs * joined % tiles.weight_rows for outputs, _ in parts)
    arrays, body = _declare_matrices(parts, gate)
    body += f"""
        using P = Plan<{form.struct}, {tiles.struct}, {inputs}, {joined}, {splits}, {int(ragged)},
                       {tiles.period(form)}, {shared_bytes}>;
        """
    if fan:
        given, scalars = ["x", "batches"], []
        body += f"expert_product<P, {fan}>(x, (unsigned*)batches, matrices, gate, *outs);"
    else:
        given, scalars = ["x"], ["rows"]
        body += "dense_product<P>(x, rows, matrices, gate, outs);"
    arrays = [*given, *arrays]
    return Kernel(
        "formats staging linear", arrays, scalars, tiles.threads, body, shared_bytes, early=True
    )


@cache
def _generate_matvec(
    form: Format, inputs: int, parts: _Parts, gate: GatedActivation | None, tiles: MatvecTiling
) -> Kernel:
    joined = 2 if gate else 1
    shared_bytes = tiles.shared_bytes(form, joined)
    arrays, body = _declare_matrices(parts, gate)
    body += f"""matvec<{is_bf16(form.dtype)}, {form.group_size}, {inputs}, {joined},
        {tiles.outputs}, {tiles.stages}, {shared_bytes}>(x, matrices, gate, outs);"""
    headers = "rows staging linear matvec"
    return Kernel(headers, ["x", *arrays], [], 32 * tiles.warps, body, shared_bytes, early=True)


def _declare_matrices(parts: _Parts, gate: GatedActivation | None) -> tuple[list[str], str]:
    """Return the names of the weights and results, and source for `matrices`, `outs` and `gate`."""
    weights = [f"{name}{index}" for index, (_, names) in enumerate(parts) for name in names]
    results = [f"y{index}" for index in range(1 if gate else len(parts))]
    matrices = ", ".join(_matrix(index, *part) for index, part in enumerate(parts))
    source = f"""
        const Matrix matrices[] = {{{matrices}}};
        void* const outs[] = {{{", ".join(results)}}};
        auto gate = [](float gate, float up) {{ return {gate.source if gate else "gate"}; }};
        """
    return [*weights, *results], source


def _matrix(index: int, outputs: int, names: tuple[str, ...]) -> str:
    pointers = [
        f"(const {kind}*){name}{index}" if name in names else "nullptr"
        for name, kind in FIELDS.items()
    ]
    return f"{{{', '.join(pointers)}, {outputs}}}"
