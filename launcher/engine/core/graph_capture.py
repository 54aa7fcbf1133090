"""Preparing the passes that a backend replays, so that no request waits or lacks room for one."""

from collections.abc import Sequence

import mlx.core as mx

from launcher.engine.model.backend import ForwardPass
from launcher.engine.model.parallel.pipeline_parallel import inputs_for
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.memory.costs import Costs

_PROMPTS = (3, 6, 9, 12)  # the lengths of the sequences that are compared
_MAX_CHUNK = 16  # each length takes a graph


def capture_graphs(
    runner: ModelRunner, costs: Costs, room_bytes: int, parallel: int, chunk: int
) -> None:
    """For decoding up to `parallel` sequences, and one that takes up to `chunk` tokens at once."""
    if not (replay := runner.graph_runner):
        return
    chunk = min(chunk, _MAX_CHUNK)

    def start(lengths: Sequence[int], tokens: int) -> list[ScheduledSeq]:
        """Work for so many tokens in each of some new sequences. All other state is dropped."""
        mx.synchronize()
        runner.reset()
        blocks, ends = BlockManager(costs.model_spec), [length + tokens for length in lengths]
        tables = [blocks.extend(blocks.empty, end, end, end) for end in ends]
        runner.apply(blocks.take_changes())
        sequences = list(zip(lengths, tables, strict=True))
        for length, table in sequences:
            runner.forward([ScheduledSeq(range(length, 2 * length), 0, table)] if length else [])
        return [
            ScheduledSeq(range(n, n + tokens), n, table, wants_logits=True)
            for n, table in sequences
        ]

    def described(work: list[ScheduledSeq], rows: int) -> ForwardPass:
        tokens = mx.array([token for each in work for token in each.tokens], mx.uint32)
        return ForwardPass(inputs_for(runner.model, tokens), *runner.build_metadata(work, rows))

    # Without slots, a pass over several sequences' guesses is replayed with a row for each token.
    apart = chunk > 1 and parallel > 1 and not costs.model_spec.has_slots
    most = max(parallel, min(parallel * chunk, MAX_CHECKED_TOKENS) * apart)
    sizes = {rows for n in range(most) if (rows := replay.rows_for([1] * (n + 1)))}
    shapes = [(rows, 1) for rows in sizes]
    shapes += [(1, tokens) for tokens in range(2, chunk + 1) if runner.cache_layout.packs]
    (longest,) = start([0], chunk)
    for rows, tokens in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
        replay.prepare(described([longest._replace(tokens=range(tokens))], rows))
    fitting = room_bytes // costs.request_bytes(_PROMPTS[-1] + 1, _PROMPTS[-1])
    lengths = _PROMPTS[: max(min(parallel, fitting), 1)]
    replay.check(lambda: described(start(lengths, 1), len(lengths)), len(lengths))
    mx.synchronize()
    runner.reset()
