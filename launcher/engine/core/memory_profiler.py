"""Measuring activations on small shapes, through as few layers as show every kind."""

import time
from contextlib import suppress
from dataclasses import replace
from itertools import count

import mlx.core as mx

from launcher.engine.model.introspect.cache_layout import signature
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.memory.costs import Costs
from launcher.memory.model_spec import ModelSpec

# CUDA expands weights above 384 tokens, and the line must not be drawn across that step.
_SIZES = (4, 16, 64, 256, 400, 512, 1024)
_MARGIN = 1.25
_CLEAR_SCORES = 256  # on a shorter chunk the score matrix is lost among the rest


class _DeepEnough(Exception):
    pass


def profile_run(
    runner: ModelRunner, estimate: Costs, room_bytes: int, step: int, slow_seconds: float
) -> Costs | None:
    """What was measured, or None if there is no room to measure anything.

    No larger size is tried after one that took `slow_seconds`.
    """
    samples: list[tuple[int, int]] = []

    def is_safe(tokens: int, context: int) -> bool:
        """Apart from the scores, activations grow no faster than the tokens."""
        scaled = tokens * samples[-1][1] / samples[-1][0] if samples else 0
        scores = tokens * context * estimate.score_bytes
        bound = estimate.model_spec.cache_bytes(context, tokens) + _MARGIN * (scaled + scores)
        return max(bound, estimate.request_bytes(context, tokens)) <= room_bytes

    for tokens in _SIZES:
        if (samples and tokens > step) or not is_safe(tokens, tokens):
            break
        started = time.monotonic()
        samples.append((tokens, _transient_bytes(runner, estimate.model_spec, [tokens])))
        if len(samples) > 1 and time.monotonic() - started > slow_seconds:
            break
    if not samples:
        return None
    measured = _line_through(estimate, samples)
    tokens, first = samples[-1]
    if tokens >= _CLEAR_SCORES and estimate.score_bytes and is_safe(tokens, 2 * tokens):
        # A GPU frees buffers a little late, and this difference is multiplied by the context.
        second = min(
            _transient_bytes(runner, estimate.model_spec, [tokens, tokens]) for _ in range(2)
        )
        per_score = (second - first - tokens * estimate.context_bytes) // tokens**2
        measured = replace(measured, score_bytes=max(per_score, 0))
    return measured


def _line_through(estimate: Costs, samples: list[tuple[int, int]]) -> Costs:
    rest = replace(estimate, fixed_bytes=0, token_bytes=0, context_bytes=0)
    points = [(n, max(size - rest.prefill_bytes([(n, n)]), 0)) for n, size in samples]
    (few, small), (many, large) = points[max(len(points) - 2, 0)], points[-1]
    slope = max((large - small) // (many - few), 0) if many > few else 0
    return replace(estimate, token_bytes=slope, fixed_bytes=max(s - slope * n for n, s in points))


def _transient_bytes(runner: ModelRunner, shape: ModelSpec, chunks: list[int]) -> int:
    """The peak above what stays, in the last chunk."""
    kinds = list(map(signature, runner.model.layers))
    depth, after_layer = max(map(kinds.index, kinds)) + 2, runner.layerwise_eval.after_layer
    blocks, position = BlockManager(shape), 0
    table = blocks.empty
    limit = mx.set_memory_limit(1)  # as when memory is tight: MLX does not run ahead
    try:
        for tokens in chunks:
            layers = count(1)

            def stop_when_deep(layers: "count[int]" = layers) -> None:
                if next(layers) > depth:
                    raise _DeepEnough

            runner.layerwise_eval.after_layer = stop_when_deep
            table = blocks.remove_skipped_blocks(table, position)
            table = blocks.extend(table, position + tokens, sum(chunks), tokens)
            runner.apply(blocks.take_changes())
            mx.synchronize()
            mx.reset_peak_memory()
            with suppress(_DeepEnough):  # logits are asked for so that every layer runs, and left
                runner.forward(
                    [ScheduledSeq([n % 64 for n in range(tokens)], position, table, True)]
                )
            mx.synchronize()
            position += tokens
        return int(max(mx.get_peak_memory() - mx.get_active_memory(), 0))
    finally:
        runner.layerwise_eval.after_layer = after_layer
        runner.reset()
        mx.set_memory_limit(limit)
