"""Generate and launch the matmul kernels of linear.cuh, few_rows.cuh and matvec.cuh."""

from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from launcher.engine.backends.activations import GatedActivation
from launcher.engine.backends.cuda import tiling
from launcher.engine.backends.cuda.few_rows import STAGES, FewRowsTiling, few_rows_tiling
from launcher.engine.backends.cuda.formats import FIELDS, Format, Matrix
from launcher.engine.backends.cuda.kernel import Dimensions, Kernel, is_bf16
from launcher.engine.backends.cuda.matvec import MatvecTiling, matvec_tiling
from launcher.engine.backends.cuda.moe_router import ExpertGroups
from launcher.engine.backends.cuda.tiling import Tiling

_Signatures = tuple[tuple[int, tuple[str, ...]], ...]  # for each matrix: its width and array names

# The kinds of matmul in linear.cuh: the kernel's input arrays, its scalars, and the call.
_Product = tuple[tuple[str, ...], tuple[str, ...], str]
_DENSE: _Product = ("x",), ("rows",), "dense_product<P>(x, rows, matrices, gate, outs);"
_SPLIT_INPUTS = 1024  # what each split of `partial_sums` should take


class Matmul:
    """Multiplies one input by one or more matrices of the same format, in a single launch.

    Each matrix gives its own result. With an `activation`, the two matrices are an MLP's gate and
    up projections, and give one result.
    """

    def __init__(
        self, matrices: Sequence[Matrix], activation: GatedActivation | None = None
    ) -> None:
        self.format = matrices[0].format
        self.inputs = matrices[0].inputs
        self._activation = activation
        self._signatures = tuple((matrix.outputs, tuple(matrix.arrays)) for matrix in matrices)
        self._arrays = [array for matrix in matrices for array in matrix.arrays.values()]
        widths = [matrix.outputs for matrix in matrices]
        self.widths = widths[:1] if activation else widths  # the width of each result
        self._weight_rows = sum(matrix.outputs for matrix in matrices)
        self._num_steps = -(-self.inputs // self.format.step)
        self._matvec = matvec_tiling(self.format, self.inputs, self.widths, 2 if activation else 1)

    def __call__(self, x: mx.array) -> list[mx.array]:
        """Return `x @ W.T`, plus any bias, for each matrix."""
        num_rows = self._count_rows(x)
        is_gated = bool(self._activation)
        if num_rows == 1 and self._matvec:
            return self._multiply_one_row(x, self._matvec)
        if few := few_rows_tiling(self.format, self.inputs, self.widths, is_gated, num_rows):
            num_splits = few.splits
            kernel = _few_rows_kernel(
                self.format, self.inputs, self._signatures, self._activation, few
            )
            outputs = self._launch(kernel, x, num_splits, (few.blocks, num_splits, 1))
        else:
            tiles = self._dense_tiling(x, may_split=not is_gated)
            outputs, num_splits = self._multiply_dense(x, tiles), tiles.splits
        if num_splits > 1:
            return [partial_sums.sum(-2).astype(self.format.dtype) for partial_sums in outputs]
        return outputs

    def partial_sums(self, x: mx.array) -> mx.array:
        """Return `x @ W.T` in float32, as sums over parts of the inputs: `[..., parts, outputs]`.

        This suits a router, whose few outputs would leave most of the GPU idle.
        """
        tiles = self._dense_tiling(x, may_split=False)
        num_splits = min(max(self.inputs // _SPLIT_INPUTS, 2), tiling.MAX_SPLITS)
        return self._multiply_dense(x, tiles._replace(splits=num_splits))[0]

    def by_head(self, x: mx.array) -> mx.array:
        """Multiply each head of `x`, which is `[..., heads, 1, inputs]`, by its own matrix."""
        num_heads = x.shape[-3]
        num_tokens = self._count_rows(x) // num_heads
        tiles = tiling.fit_to_device(tiling.for_heads(num_tokens, self._num_steps), self.format)
        call = f"head_product<P, {num_heads}>(x, tokens, matrices, gate, *outs);"
        return self._kernel(tiles, (("x",), ("tokens",), call))(
            [x, *self._arrays],
            [(*x.shape[:-1], self.widths[0])],
            [self.format.dtype],
            [num_tokens],
            (-(-num_tokens // tiles.rows), self._num_output_blocks(tiles), num_heads),
        )[0]

    def by_expert(self, x: mx.array, groups: ExpertGroups) -> mx.array:
        """Run a grouped matmul, and return a result for each (token, expert) choice.

        `x` has either a row for each choice, or a row for each token, which the token's choices
        share.
        """
        choices = groups.choices
        tiles = tiling.for_few_experts(
            groups.rows, len(groups.table) * self._weight_rows, self._num_steps, self.format
        ) or tiling.fit_to_device(tiling.for_experts(groups.rows, self._num_steps), self.format)
        choices_per_row = choices.size // self._count_rows(x)
        call = (
            f"expert_product<P, {choices_per_row}>(x, (unsigned*)batches, matrices, gate, *outs);"
        )
        return self._kernel(tiles, (("x", "batches"), (), call))(
            [x, groups.table, *self._arrays],
            [(*choices.shape, self.widths[0])],
            [self.format.dtype],
            [],
            (self._num_output_blocks(tiles), len(groups.table), 1),
        )[0]

    def accepts(self, x: mx.array) -> bool:
        """Return whether `x` has the kernel's dtype and is not empty."""
        return bool(x.size and x.dtype == self.format.dtype)

    def _dense_tiling(self, x: mx.array, may_split: bool) -> Tiling:
        num_rows = self._count_rows(x)
        tiles = tiling.for_dense(self.format, num_rows, self._weight_rows, self.inputs, may_split)
        return tiling.fit_to_device(tiles, self.format)

    def _multiply_dense(self, x: mx.array, tiles: Tiling) -> list[mx.array]:
        blocks = -(-self._count_rows(x) // tiles.rows), self._num_output_blocks(tiles), tiles.splits
        return self._launch(self._kernel(tiles, _DENSE), x, tiles.splits, blocks)

    def _launch(
        self, kernel: Kernel, x: mx.array, num_splits: int, blocks: Dimensions
    ) -> list[mx.array]:
        """Launch a dense matmul. With split-K it gives float32 partial sums, on an extra axis."""
        split_axis = (num_splits,) if num_splits > 1 else ()
        output_dtype = mx.float32 if num_splits > 1 else self.format.dtype
        return kernel(
            [x, *self._arrays],
            [(*x.shape[:-1], *split_axis, width) for width in self.widths],
            [output_dtype] * len(self.widths),
            [self._count_rows(x)],
            blocks,
        )

    def _kernel(self, tiles: Tiling, product: _Product) -> Kernel:
        return _matmul_kernel(
            self.format, self.inputs, self._signatures, self._activation, tiles, product
        )

    def _multiply_one_row(self, x: mx.array, tiles: MatvecTiling) -> list[mx.array]:
        kernel = _matvec_kernel(self.format, self.inputs, self._signatures, self._activation, tiles)
        return kernel(
            [x, *self._arrays],
            [(*x.shape[:-1], width) for width in self.widths],
            [self.format.dtype] * len(self.widths),
            [],
            (tiles.blocks(self.widths), 1, 1),
        )

    def _count_rows(self, x: mx.array) -> int:
        if x.shape[-1] != self.inputs:  # the kernel would run past the arrays' ends
            raise ValueError(f"A matrix with {self.inputs} inputs was given {x.shape}.")
        return int(x.size // self.inputs)

    def _num_output_blocks(self, tiles: Tiling) -> int:
        """Count the thread blocks that cover the outputs of all the matrices."""
        outputs_per_block = tiles.weight_rows // (2 if self._activation else 1)
        return sum(-(-width // outputs_per_block) for width in self.widths)


@cache
def _matmul_kernel(
    weight_format: Format,
    num_inputs: int,
    signatures: _Signatures,
    activation: GatedActivation | None,
    tiles: Tiling,
    product: _Product,
) -> Kernel:
    """Instantiate the matmul kernel."""
    input_names, scalars, call = product
    matrices_per_result = 2 if activation else 1
    shared_bytes = tiles.shared_bytes(weight_format)
    is_ragged = any(outputs * matrices_per_result % tiles.weight_rows for outputs, _ in signatures)
    arrays, body = _declare_matrices(signatures, activation)
    body += f"""
        using P = Plan<{weight_format.struct}, {tiles.struct}, {num_inputs},
                       {matrices_per_result}, {tiles.splits}, {int(is_ragged)},
                       {tiles.period(weight_format)}, {shared_bytes}>;
        {call}"""
    arrays = [*input_names, *arrays]
    headers = "elementwise formats staging linear"
    return Kernel(headers, arrays, scalars, tiles.threads, body, shared_bytes, early=True)


@cache
def _few_rows_kernel(
    weight_format: Format,
    num_inputs: int,
    signatures: _Signatures,
    activation: GatedActivation | None,
    tiles: FewRowsTiling,
) -> Kernel:
    """Instantiate the kernel that keeps a few rows of the input in registers."""
    shared_bytes = tiles.shared_bytes(weight_format)
    arrays, body = _declare_matrices(signatures, activation)
    body += f"""few_rows<{is_bf16(weight_format.dtype)}, {weight_format.group_size}, {num_inputs},
        {2 if activation else 1}, {tiles.columns}, {tiles.warp_inputs}, {tiles.warps},
        {STAGES}, {shared_bytes}>(x, rows, matrices, gate, outs);"""
    headers = "rows elementwise formats staging linear few_rows"
    threads = 32 * tiles.warps
    return Kernel(headers, ["x", *arrays], ["rows"], threads, body, shared_bytes, early=True)


@cache
def _matvec_kernel(
    weight_format: Format,
    num_inputs: int,
    signatures: _Signatures,
    activation: GatedActivation | None,
    tiles: MatvecTiling,
) -> Kernel:
    """Instantiate the GEMV kernel."""
    matrices_per_result = 2 if activation else 1
    shared_bytes = tiles.shared_bytes(weight_format, matrices_per_result)
    arrays, body = _declare_matrices(signatures, activation)
    body += f"""matvec<{is_bf16(weight_format.dtype)}, {weight_format.group_size}, {num_inputs},
        {matrices_per_result}, {tiles.outputs}, {tiles.stages},
        {shared_bytes}>(x, matrices, gate, outs);"""
    headers = "rows elementwise staging linear matvec"
    return Kernel(headers, ["x", *arrays], [], 32 * tiles.warps, body, shared_bytes, early=True)


def _declare_matrices(
    signatures: _Signatures, activation: GatedActivation | None
) -> tuple[list[str], str]:
    """Return the kernel's weight and result parameters, and the C++ that gathers them.

    The C++ declares `matrices`, `outs` and the activation `gate`.
    """
    weights = [f"{name}{index}" for index, (_, names) in enumerate(signatures) for name in names]
    results = [f"y{index}" for index in range(1 if activation else len(signatures))]
    matrices = ", ".join(
        _matrix_initializer(index, *signature) for index, signature in enumerate(signatures)
    )
    expression = activation.source if activation else "gate"
    source = f"""
        const Matrix matrices[] = {{{matrices}}};
        void* const outs[] = {{{", ".join(results)}}};
        auto gate = [](float gate, float up) {{ return {expression}; }};
        """
    return [*weights, *results], source


def _matrix_initializer(index: int, num_outputs: int, names: tuple[str, ...]) -> str:
    """Return the C++ initializer of one `Matrix`, with nullptr for the arrays that it lacks."""
    pointers = [
        f"(const {ctype}*){name}{index}" if name in names else "nullptr"
        for name, ctype in FIELDS.items()
    ]
    return f"{{{', '.join(pointers)}, {num_outputs}}}"
