"""The quick comparison of fast paths with plain arithmetic, at every start.

Logits cannot tell, since over many layers of experts one different rounding grows until nothing is
alike. So the model runs a few tokens, and one layer of each kind is compared on its own inputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.kernel_check import matmul, merged_linear, stores
from launcher.engine.backends.kernel_check.error_report import ErrorReport, attribute_failure
from launcher.engine.backends.registry import backends_for
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.memory.costs import Costs
from launcher.settings.schema import FastPathSettings

_PROMPTS = (11, 5)  # together the smallest chunk, for which every plan has room
_DECODED_ROWS = 12  # enough to outvote ties between experts


def make_checked_runner(
    model: nn.Module, structure: CacheLayout, fast: FastPathSettings, costs: Costs, room_bytes: int
) -> ModelRunner:
    """Raises FastPathFailed, and the model is then of no more use."""
    stock = {id(module): type(module) for module in model.modules()}
    with attribute_failure(matmul.ALL) if fast.linear_kernels else nullcontext():
        runner = ModelRunner(model, structure, backends_for(fast, room_bytes))
    merged_linear.compare(model, getattr(mx, costs.model_spec.dtype), tally := ErrorReport())
    tally.check()
    if not (fast.linear_kernels or fast.paged_attention):
        return runner
    together = structure.batches and costs.request_bytes(32, 16, len(_PROMPTS)) <= room_bytes
    prompts = _PROMPTS if together else (sum(_PROMPTS),)
    replay, runner.graph_runner = runner.graph_runner, None  # it has a comparison of its own
    stores.compare(runner.stores, tally)
    for work in _passes(runner, costs, prompts):
        with matmul.compare(model, stock if fast.linear_kernels else {}, tally, work):
            mx.eval(runner.forward(work))
    mx.synchronize()
    tally.check()
    runner.graph_runner = replay
    runner.reset()
    return runner


def _passes(
    runner: ModelRunner, costs: Costs, prompts: Sequence[int]
) -> Iterator[list[ScheduledSeq]]:
    blocks, steps = BlockManager(costs.model_spec), _DECODED_ROWS // len(prompts)
    tables = [blocks.extend(blocks.empty, n + steps, n + steps, n + steps) for n in prompts]
    runner.apply(blocks.take_changes())
    rows = list(zip(prompts, tables, strict=True))
    yield [ScheduledSeq(range(length, 2 * length), 0, table) for length, table in rows]
    for step in range(steps):
        yield [
            ScheduledSeq([2 * n + step], n + step, table, wants_logits=True) for n, table in rows
        ]
