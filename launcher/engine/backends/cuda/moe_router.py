"""Choose each token's experts and group the choices by expert, without a copy to the host.

A choice is one (token, expert) pair.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.backends.cuda.tiling import MAX_GRAPH_TOKENS, expert_group_rows

MAX_TOP_K = 32  # each of a token's choices takes one lane of a warp
_WARPS = 16
_TOKENS_IN_ONE_BLOCK = 64


@dataclass(frozen=True)
class ExpertGroups:
    """The router's choices, sorted into groups that each use one expert.

    `choices` holds each choice's expert. A row of `table` is one group: its expert, its number of
    choices, and their indices (see moe_router.cuh).
    """

    choices: mx.array
    table: mx.array

    @property
    def rows(self) -> int:
        """The most choices that one group holds."""
        return int(self.table.shape[1] - 2)


def group_by_expert(choices: mx.array, num_experts: int) -> ExpertGroups:
    """Sort the choices that any router has made into expert groups."""
    group_rows, max_groups = _table_size(choices.size, num_experts)
    (table,) = _group_kernel(num_experts)(
        [choices.astype(mx.uint32)],
        [(max_groups, 2 + group_rows)],
        [mx.int32],
        [choices.size, group_rows, max_groups],
        (1, 1, 1),
    )
    return ExpertGroups(choices, table)


def route(logits: mx.array, top_k: int, renormalized: bool) -> tuple[ExpertGroups, mx.array]:
    """Choose each token's top-k experts, and return the expert groups and the scores.

    The scores are a softmax over the top-k logits if `renormalized`, else over all logits.
    """
    *batch_shape, num_experts = logits.shape
    kernel = _route_kernel(logits.dtype, num_experts, top_k, renormalized)
    return launch_router(kernel, [logits], (*batch_shape, top_k), logits.dtype, num_experts)


def launch_router(
    kernel: Kernel,
    inputs: Sequence[mx.array],
    shape: tuple[int, ...],
    score_dtype: mx.Dtype,
    num_experts: int,
) -> tuple[ExpertGroups, mx.array]:
    """Launch a `router_kernel`, and return the groups and scores of choices of this shape."""
    num_tokens = math.prod(shape[:-1])
    group_rows, max_groups = _table_size(math.prod(shape), num_experts)
    num_blocks = 1 if num_tokens <= _TOKENS_IN_ONE_BLOCK else -(-num_tokens // _WARPS)
    choices, scores, table = kernel(
        inputs,
        [shape, shape, (max_groups, 2 + group_rows)],
        [mx.uint32, score_dtype, mx.int32],
        [num_tokens, group_rows, max_groups],
        (num_blocks, 1, 1),
    )
    # The kernel fills the table only if it ran as a single block.
    groups = (
        ExpertGroups(choices, table) if num_blocks == 1 else group_by_expert(choices, num_experts)
    )
    return groups, scores


def weighted_sum(expert_outputs: mx.array, scores: mx.array) -> mx.array:
    """Sum each token's expert outputs, weighted by their scores.

    For a prefill, a kernel does this in one pass over memory. A few tokens are left to MLX's
    operations, which a CUDA graph fuses with what follows.
    """
    *batch_shape, top_k, width = expert_outputs.shape
    num_tokens = scores.size // top_k
    if num_tokens <= MAX_GRAPH_TOKENS or width % 8:
        return (expert_outputs * scores[..., None]).sum(axis=-2)
    kernel = _sum_kernel(expert_outputs.dtype, top_k, width)
    grid = -(-num_tokens * width // (8 * kernel.threads)), 1, 1
    return kernel(
        [expert_outputs, scores],
        [(*batch_shape, width)],
        [expert_outputs.dtype],
        [num_tokens],
        grid,
    )[0]


def _table_size(num_assignments: int, num_experts: int) -> tuple[int, int]:
    """Return the size of an expert group, and the most groups that any routing can need."""
    group_rows = expert_group_rows(num_assignments, num_experts)
    max_active_experts = min(num_assignments, num_experts)
    # At worst, one choice opens a group for each expert, and every `group_rows` more open another.
    return group_rows, max_active_experts + (num_assignments - max_active_experts) // group_rows


@cache
def _group_kernel(num_experts: int) -> Kernel:
    body = (
        f"group_by_expert<{num_experts}>((unsigned*)choices, count, rows, capacity, (int*)table);"
    )
    return Kernel("moe_router", ["choices", "table"], ["count", "rows", "capacity"], 1024, body)


@cache
def _route_kernel(dtype: mx.Dtype, num_experts: int, top_k: int, renormalized: bool) -> Kernel:
    choose = f"""choose_experts<{is_bf16(dtype)}, {num_experts}, {top_k}>((half_bits*)logits,
        tokens, {int(renormalized)}, (unsigned*)choices, (half_bits*)scores);"""
    return router_kernel(["logits"], choose, num_experts, top_k)


def router_kernel(inputs: Sequence[str], choose: str, num_experts: int, top_k: int) -> Kernel:
    """Instantiate a top-k kernel around `choose`, C++ that fills in `choices` and `scores`.

    A single block sees every choice, so it groups them too.
    """
    body = f"""{choose}
        if (gridDim.x == 1)
          group_by_expert<{num_experts}>(
            (unsigned*)choices, tokens * {top_k}, rows, capacity, (int*)table);"""
    arrays = [*inputs, "choices", "scores", "table"]
    scalars = ["tokens", "rows", "capacity"]
    return Kernel("moe_router", arrays, scalars, 32 * _WARPS, body)


@cache
def _sum_kernel(dtype: mx.Dtype, top_k: int, width: int) -> Kernel:
    body = f"""weighted_sum<{is_bf16(dtype)}, {top_k}, {width}>(
        (uint4*)results, (half_bits*)scores, (uint4*)out, tokens);"""
    return Kernel("moe_router", ["results", "scores", "out"], ["tokens"], 256, body)
