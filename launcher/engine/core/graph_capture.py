"""Capture the decode graphs at start-up, so that no request waits or lacks memory for one."""

from collections.abc import Sequence

import mlx.core as mx

from launcher.engine.model.backend import ForwardPass
from launcher.engine.model.parallel.pipeline_parallel import inputs_for
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.memory.costs import Costs

_CHECK_PROMPT_LENGTHS = (3, 6, 9, 12)  # of the sequences on which graphs are checked
_MAX_QUERY_LEN = 16  # each length takes a graph


def capture_graphs(
    runner: ModelRunner, costs: Costs, available_bytes: int, max_num_seqs: int, max_query_len: int
) -> None:
    """Capture a graph for every decode shape, and check the graphs against the plain model.

    The shapes are up to `max_num_seqs` sequences of one token each, and one sequence of up to
    `max_query_len` tokens.
    """
    graph_runner = runner.graph_runner
    if not graph_runner:
        return
    max_query_len = min(max_query_len, _MAX_QUERY_LEN)

    def dummy_batch(prompt_lengths: Sequence[int], query_len: int) -> list[ScheduledSeq]:
        """Drop all state, prefill dummy prompts, and schedule `query_len` more tokens for each."""
        mx.synchronize()
        runner.reset()
        blocks = BlockManager(costs.model_spec)
        ends = [length + query_len for length in prompt_lengths]
        block_tables = [blocks.extend(blocks.empty, end, end, end) for end in ends]
        runner.apply(blocks.take_changes())
        prompts = list(zip(prompt_lengths, block_tables, strict=True))
        for length, block_table in prompts:
            prefill = [ScheduledSeq(range(length, 2 * length), 0, block_table)] if length else []
            runner.forward(prefill)
        return [
            ScheduledSeq(range(length, length + query_len), length, block_table, wants_logits=True)
            for length, block_table in prompts
        ]

    def forward_pass(scheduled_seqs: list[ScheduledSeq], batch_size: int) -> ForwardPass:
        tokens = mx.array([token for seq in scheduled_seqs for token in seq.tokens], mx.uint32)
        inputs = inputs_for(runner.model, tokens)
        return runner.graph_pass(inputs, scheduled_seqs, batch_size)

    max_rows = max_num_seqs
    if max_query_len > 1 and max_num_seqs > 1:
        # Several sequences' draft tokens run with one row for each token.
        max_rows = max(max_rows, min(max_num_seqs * max_query_len, MAX_CHECKED_TOKENS))
    padded_sizes = (graph_runner.rows_for([1] * num_rows) for num_rows in range(1, max_rows + 1))
    batch_sizes = {batch_size for batch_size in padded_sizes if batch_size}
    shapes = [(batch_size, 1) for batch_size in batch_sizes]
    if runner.cache_layout.packs:
        shapes += [(1, query_len) for query_len in range(2, max_query_len + 1)]

    (longest,) = dummy_batch([0], max_query_len)
    for batch_size, query_len in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
        graph_runner.prepare(forward_pass([longest._replace(tokens=range(query_len))], batch_size))

    longest_prompt = _CHECK_PROMPT_LENGTHS[-1]
    num_fitting = available_bytes // costs.request_bytes(longest_prompt + 1, longest_prompt)
    lengths = _CHECK_PROMPT_LENGTHS[: max(min(max_num_seqs, num_fitting), 1)]
    graph_runner.check(lambda: forward_pass(dummy_batch(lengths, 1), len(lengths)), len(lengths))
    mx.synchronize()
    runner.reset()
