"""Measure activation memory by prefilling short dummy prompts through the first few layers."""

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

# Above 384 tokens, CUDA dequantizes the weights and memory use jumps. The line is fitted through
# the last two sizes that ran, so both 400 and 512 are here to give it two points above the jump.
_CHUNK_SIZES = (4, 16, 64, 256, 400, 512, 1024)
_SAFETY_FACTOR = 1.25
_MIN_TOKENS_FOR_SCORES = 256  # in a shorter chunk, the attention scores are too small to measure


class _DeepEnough(Exception):
    """Stops a forward pass once every kind of layer has run."""


def profile_run(
    runner: ModelRunner,
    estimated: Costs,
    available_bytes: int,
    prefill_step: int,
    slow_seconds: float,
) -> Costs | None:
    """Return the measured costs, or None if there is too little memory to measure anything.

    Chunks grow until one might not fit, exceeds `prefill_step`, or takes over `slow_seconds`.
    """
    model_spec = estimated.model_spec
    samples: list[tuple[int, int]] = []  # each chunk's tokens and activation bytes

    def is_safe(num_tokens: int, context: int) -> bool:
        """Predict from the last sample whether a chunk fits.

        Apart from the attention scores, activations grow no faster than the number of tokens.
        """
        scaled_bytes = 0.0
        if samples:
            last_num_tokens, last_bytes = samples[-1]
            scaled_bytes = num_tokens * last_bytes / last_num_tokens
        all_scores_bytes = num_tokens * context * estimated.score_bytes
        activation_bytes = _SAFETY_FACTOR * (scaled_bytes + all_scores_bytes)
        predicted_bytes = model_spec.cache_bytes(context, num_tokens) + activation_bytes
        return max(predicted_bytes, estimated.request_bytes(context, num_tokens)) <= available_bytes

    for num_tokens in _CHUNK_SIZES:
        if (samples and num_tokens > prefill_step) or not is_safe(num_tokens, num_tokens):
            break
        start_time = time.monotonic()
        samples.append((num_tokens, _activation_bytes(runner, model_spec, [num_tokens])))
        if len(samples) > 1 and time.monotonic() - start_time > slow_seconds:
            break
    if not samples:
        return None
    measured = _fit_line(estimated, samples)

    # A second chunk of the same size attends to twice the context, which isolates the scores.
    num_tokens, first_chunk_bytes = samples[-1]
    if (
        num_tokens >= _MIN_TOKENS_FOR_SCORES
        and estimated.score_bytes
        and is_safe(num_tokens, 2 * num_tokens)
    ):
        # Take the lower of two runs. A GPU frees buffers a little late, and any error here is later
        # multiplied by the context length.
        second_chunk_bytes = min(
            _activation_bytes(runner, model_spec, [num_tokens, num_tokens]) for _ in range(2)
        )
        growth_bytes = second_chunk_bytes - first_chunk_bytes - num_tokens * estimated.context_bytes
        growth_bytes -= estimated.expanded_mask_bytes(num_tokens, 2 * num_tokens)
        growth_bytes += estimated.expanded_mask_bytes(num_tokens, num_tokens)
        measured = replace(measured, score_bytes=max(growth_bytes // num_tokens**2, 0))
    return measured


def _fit_line(estimated: Costs, samples: list[tuple[int, int]]) -> Costs:
    """Fit `fixed_bytes + token_bytes * tokens` to what the other costs do not explain.

    The slope comes from the last two samples. The intercept is the lowest that covers all samples.
    """
    other_costs = replace(estimated, fixed_bytes=0, token_bytes=0, context_bytes=0)
    points = [
        (num_tokens, max(num_bytes - other_costs.prefill_bytes([(num_tokens, num_tokens)]), 0))
        for num_tokens, num_bytes in samples
    ]
    slope = 0
    if len(points) > 1:
        (x1, y1), (x2, y2) = points[-2:]
        slope = max((y2 - y1) // (x2 - x1), 0)
    intercept = max(y - slope * x for x, y in points)
    return replace(estimated, token_bytes=slope, fixed_bytes=intercept)


def _activation_bytes(runner: ModelRunner, model_spec: ModelSpec, chunk_sizes: list[int]) -> int:
    """Prefill chunks of one sequence. Return the last chunk's peak above the memory that stays."""
    layer_kinds = [signature(layer) for layer in runner.model.layers]
    # Run at least until every kind of layer has appeared, and one layer more.
    depth = max(layer_kinds.index(kind) for kind in layer_kinds) + 2
    saved_after_layer = runner.layerwise_eval.after_layer
    blocks = BlockManager(model_spec)
    block_table = blocks.empty
    position = 0
    saved_limit = mx.set_memory_limit(1)  # as when memory is tight: MLX does not run ahead
    try:
        for num_tokens in chunk_sizes:
            layer_counter = count(1)

            def stop_when_deep(layer_counter: "count[int]" = layer_counter) -> None:
                if next(layer_counter) > depth:
                    raise _DeepEnough

            runner.layerwise_eval.after_layer = stop_when_deep
            block_table = blocks.remove_skipped_blocks(block_table, position)
            block_table = blocks.extend(
                block_table, position + num_tokens, sum(chunk_sizes), num_tokens
            )
            runner.apply(blocks.take_changes())
            mx.synchronize()
            mx.reset_peak_memory()
            tokens = [index % 64 for index in range(num_tokens)]
            with suppress(_DeepEnough):
                # Without logits, a pass would compute only the state that later tokens need.
                # The logits themselves are never evaluated.
                runner.forward([ScheduledSeq(tokens, position, block_table, True)])
            mx.synchronize()
            position += num_tokens
        return int(max(mx.get_peak_memory() - mx.get_active_memory(), 0))
    finally:
        runner.layerwise_eval.after_layer = saved_after_layer
        runner.reset()
        mx.set_memory_limit(saved_limit)
