"""A quick check of the fast paths against reference arithmetic, at every start.

Comparing logits would not work: over many layers of experts, one different rounding grows until
nothing matches. So the model runs a few tokens, and one layer of each kind is compared on the
inputs that it really gets. CUDA has other kernels for other sizes of pass, which then run on
single layers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.backends.kernel_check import (
    cpu_kernels,
    long_passes,
    matmul,
    merged_linear,
    row_counts,
    sampler,
    stores,
)
from launcher.engine.backends.kernel_check.error_report import (
    CheckedOp,
    ErrorReport,
    attribute_failure,
    to_host,
)
from launcher.engine.backends.registry import backends_for
from launcher.engine.model.backend import choose_sampler
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import BlockTable, ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.memory.costs import Costs
from launcher.memory.model_spec import RECURRENT_STATE
from launcher.settings.schema import FastPathSettings

_PROMPT_LENS = (11, 5)  # together the smallest prefill chunk, which fits in every plan
_DECODED_TOKENS = 12  # enough that ties between experts affect only a minority
_DRAFT_TOKENS = 2  # the last is rejected


def make_checked_runner(
    model: nn.Module,
    cache_layout: CacheLayout,
    fast: FastPathSettings,
    costs: Costs,
    available_bytes: int,
) -> ModelRunner:
    """Make the model's runner, and check each of its fast paths.

    Raise FastPathFailed if one is wrong. The model has then been patched, and must be loaded again.
    """
    original_classes = {id(module): type(module) for module in model.modules()}
    with attribute_failure(matmul.ALL) if fast.linear_kernels else nullcontext():
        runner = ModelRunner(model, cache_layout, backends_for(fast, available_bytes))
    report = ErrorReport()
    dtype = getattr(mx, costs.model_spec.dtype)
    merged_linear.compare(model, dtype, report)
    if fast.cpu_kernels:
        cpu_kernels.compare(model, dtype, report)
    report.check()
    if not (fast.linear_kernels or fast.paged_attention or fast.cpu_kernels):
        return runner
    is_batched = (
        cache_layout.batches and costs.request_bytes(32, 16, len(_PROMPT_LENS)) <= available_bytes
    )
    prompt_lens = _PROMPT_LENS if is_batched else (sum(_PROMPT_LENS),)
    graph_runner = runner.graph_runner
    runner.graph_runner = None  # graphs have a check of their own
    is_taped = runner.taped_forward is not None
    runner.taped_forward = None
    key = "fast.cpu_kernels" if fast.cpu_kernels else "fast.paged_attention"
    store_checks = stores.compare(runner.stores, report, key)
    token_ids = count(1)  # all different, so that a rejected token shows if it is kept
    patched_from = original_classes if fast.linear_kernels else {}
    first_calls: dict[str, matmul.CheckedCall] = {}
    for batch in _batches(runner, costs, prompt_lens, key):
        with matmul.compare(model, patched_from, report, batch) as calls:
            output = runner.forward(batch, _next_input_ids(token_ids, batch))
            mx.eval(output)
        first_calls = calls | first_calls
    if is_taped:
        _compare_taped(runner, costs, prompt_lens, output.logits, report)
    mx.synchronize()
    report.check()
    _check_other_sizes(model, first_calls.values(), store_checks, costs, available_bytes)
    # Of a pipeline's stages, only the last has a vocabulary.
    if costs.model_spec.vocab_size and (fast.fused_sampling or fast.cpu_kernels):
        key = "fast.cpu_kernels" if fast.cpu_kernels else "fast.fused_sampling"
        sampler.check(choose_sampler(runner.backends), costs.model_spec.vocab_size, dtype, key)
    runner.graph_runner = graph_runner
    runner.reset()
    return runner


def check_head(run_head: Callable[[], None], fast: FastPathSettings) -> None:
    """Raise FastPathFailed if a draft head cannot run on the kernels.

    Its values are not compared, since a wrong one can only cost acceptance. Attention takes the
    blame first: its shapes differ from the model's more than the matrices' do.
    """
    names = ("paged_attention", "linear_kernels", "cpu_kernels")
    if name := next((name for name in names if getattr(fast, name)), None):
        with attribute_failure(CheckedOp(f"fast.{name}", "the draft head")):
            run_head()


def _check_other_sizes(
    model: nn.Module,
    calls: Iterable[matmul.CheckedCall],
    store_checks: Sequence[stores.ReferenceCheck],
    costs: Costs,
    available_bytes: int,
) -> None:
    """Check the kernels that the short passes did not reach, beside those passes' caches."""
    model_spec = costs.model_spec
    spare_bytes = available_bytes - len(_PROMPT_LENS) * model_spec.cache_bytes(32, 16)

    def fits(num_rows: int) -> bool:
        logits_bytes = 4 * model_spec.vocab_size * min(num_rows, row_counts.MAX_LOGIT_ROWS)
        return costs.prefill_bytes([(num_rows, 0)]) + logits_bytes <= spare_bytes

    row_counts.check(calls, fits)
    if fits(long_passes.MAX_TOKENS):
        long_passes.check(model, store_checks, spare_bytes)


def _compare_taped(
    runner: ModelRunner,
    costs: Costs,
    prompt_lens: Sequence[int],
    expected_logits: mx.array,
    report: ErrorReport,
) -> None:
    """Run the same steps again, replayed from tapes, and compare the last one's logits."""
    op = CheckedOp("fast.cpu_kernels", "a replayed step")
    runner.reset()
    token_ids = count(1)
    with attribute_failure(op):
        for batch in _batches(runner, costs, prompt_lens, op.key):
            output = runner.forward(batch, _next_input_ids(token_ids, batch))
            mx.eval(output)
    report.add(op, to_host(output.logits), to_host(expected_logits))


def _next_input_ids(token_ids: Iterator[int], batch: list[ScheduledSeq]) -> mx.array:
    return mx.array([next(token_ids) for seq in batch for _ in range(seq.length)], mx.uint32)


def _batches(
    runner: ModelRunner, costs: Costs, prompt_lens: Sequence[int], key: str
) -> Iterator[list[ScheduledSeq]]:
    """Allocate blocks for made-up prompts, and yield their prefill and then their decode steps.

    The first of those verifies draft tokens, so that the later ones check the roll-back. `key` is
    the setting that turns the stores' kernels off.
    """
    block_manager = BlockManager(costs.model_spec)
    num_steps = _DECODED_TOKENS // len(prompt_lens)
    total_lens = [length + num_steps for length in prompt_lens]
    block_tables = [
        block_manager.extend(block_manager.empty, total, total, total) for total in total_lens
    ]
    with attribute_failure(CheckedOp(key, "allocating the cache")):
        runner.apply(block_manager.take_changes())
    seqs = list(zip(prompt_lens, block_tables, strict=True))
    yield [ScheduledSeq([0] * length, 0, block_table) for length, block_table in seqs]
    first_step = 0
    if costs.model_spec.rolls_back:
        yield [
            ScheduledSeq([0], length, block_table, True, num_draft_tokens=_DRAFT_TOKENS)
            for length, block_table in seqs
        ]
        if costs.model_spec.has_slots:
            with attribute_failure(CheckedOp(key, "the roll-back of recurrent state")):
                _roll_back(runner, block_manager, block_tables)
        first_step = _DRAFT_TOKENS
    for step in range(first_step, num_steps):
        yield [
            ScheduledSeq([0], length + step, block_table, wants_logits=True)
            for length, block_table in seqs
        ]


def _roll_back(
    runner: ModelRunner, block_manager: BlockManager, block_tables: Sequence[BlockTable]
) -> None:
    """Reject each sequence's last draft token.

    A store may apply the accepted ones in its next pass, or by another kernel if the slot is saved
    before that. So of several slots one is saved, and the later steps check both ways.
    """
    for block_table in block_tables:
        block_manager.commit(block_table, _DRAFT_TOKENS - 1)
    runner.apply(block_manager.take_changes())
    for block_table in block_tables[1:]:
        for store in runner.stores_of(RECURRENT_STATE):
            next(iter(store.save(*block_table[RECURRENT_STATE])))
