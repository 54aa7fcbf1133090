"""Choosing experts and grouping the choices, on the device: the host never learns the routing."""

from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.backends.cuda.tiling import MAX_REPLAYED_TOKENS, batch_rows

MAX_CHOSEN = 32  # a lane holds each of a token's choices
_WARPS = 16
_TOKENS_IN_ONE_BLOCK = 64


@dataclass(frozen=True)
class ExpertGroups:
    """`choices` sorted into batches of one expert each, laid out as moe_router.cuh says."""

    choices: mx.array
    table: mx.array

    @property
    def rows(self) -> int:
        return int(self.table.shape[1] - 2)


def group(choices: mx.array, experts: int) -> ExpertGroups:
    rows, capacity = _table_size(choices.size, experts)
    (table,) = _group_kernel(experts)(
        [choices.astype(mx.uint32)],
        [(capacity, 2 + rows)],
        [mx.int32],
        [choices.size, rows, capacity],
        (1, 1, 1),
    )
    return ExpertGroups(choices, table)


def route(logits: mx.array, chosen: int, renormalized: bool) -> tuple[ExpertGroups, mx.array]:
    """Each token's `chosen` best experts, and their softmax among themselves or among all."""
    *leading, experts = logits.shape
    tokens = logits.size // experts
    rows, capacity = _table_size(tokens * chosen, experts)
    blocks = 1 if tokens <= _TOKENS_IN_ONE_BLOCK else -(-tokens // _WARPS)
    choices, scores, table = _route_kernel(logits.dtype, experts, chosen)(
        [logits],
        [(*leading, chosen), (*leading, chosen), (capacity, 2 + rows)],
        [mx.uint32, logits.dtype, mx.int32],
        [tokens, int(renormalized), rows, capacity],
        (blocks, 1, 1),
    )
    return ExpertGroups(choices, table) if blocks == 1 else group(choices, experts), scores


def weighted_sum(results: mx.array, scores: mx.array) -> mx.array:
    """Add up the results of each token's experts, weighted by their scores.

    A prompt's take one pass over memory. Those of a few tokens are left to stock operations, which
    a replayed step fuses with what follows.
    """
    *leading, chosen, width = results.shape
    tokens = scores.size // chosen
    if tokens <= MAX_REPLAYED_TOKENS or width % 8:
        return (results * scores[..., None]).sum(axis=-2)
    kernel = _sum_kernel(results.dtype, chosen, width)
    blocks = -(-tokens * width // (8 * kernel.threads)), 1, 1
    return kernel([results, scores], [(*leading, width)], [results.dtype], [tokens], blocks)[0]


def _table_size(choices: int, experts: int) -> tuple[int, int]:
    """The rows of a batch, and the most batches that any routing can fill."""
    rows, begun = batch_rows(choices, experts), min(choices, experts)
    return rows, begun + (choices - begun) // rows


@cache
def _group_kernel(experts: int) -> Kernel:
    body = f"group_by_expert<{experts}>((unsigned*)choices, count, rows, capacity, (int*)table);"
    return Kernel("moe_router", ["choices", "table"], ["count", "rows", "capacity"], 1024, body)


@cache
def _route_kernel(dtype: mx.Dtype, experts: int, chosen: int) -> Kernel:
    """A lone block sees every choice, so it groups them too."""
    body = f"""
        choose_experts<{is_bf16(dtype)}, {experts}, {chosen}>(
          (half_bits*)logits, tokens, renormalized, (unsigned*)choices, (half_bits*)scores);
        if (gridDim.x == 1)
          group_by_expert<{experts}>(
            (unsigned*)choices, tokens * {chosen}, rows, capacity, (int*)table);"""
    arrays = ["logits", "choices", "scores", "table"]
    scalars = ["tokens", "renormalized", "rows", "capacity"]
    return Kernel("moe_router", arrays, scalars, 32 * _WARPS, body)


@cache
def _sum_kernel(dtype: mx.Dtype, chosen: int, width: int) -> Kernel:
    body = f"""weighted_sum<{is_bf16(dtype)}, {chosen}, {width}>(
        (uint4*)results, (half_bits*)scores, (uint4*)out, tokens);"""
    return Kernel("moe_router", ["results", "scores", "out"], ["tokens"], 256, body)
