"""Run a draft model to propose tokens, which the target model then verifies in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from launcher.engine.model.runner import ModelRunner
from launcher.engine.model.selection import Selection
from launcher.engine.protocol.scheduler_output import (
    BlockTable,
    SamplingState,
    ScheduledSeq,
    SchedulerOutput,
)
from launcher.engine.sample.batch_sampler import DraftRow
from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.engine.spec_decode.head_runner import Span, spans_of
from launcher.engine.spec_decode.proposer import Proposer, SampleDrafts
from launcher.memory.model_spec import RECURRENT_STATE, ModelSpec


@dataclass
class _DraftSeq:
    """One sequence's state in the draft model."""

    block_table: BlockTable
    num_computed_tokens: int = 0  # the tokens in its blocks, not counting draft tokens


class DraftModelProposer(Proposer):
    """Proposes draft tokens by decoding with a small model that has its own KV blocks."""

    runner: ModelRunner

    def __init__(
        self,
        target: ModelRunner,
        runner: ModelRunner,
        model_spec: ModelSpec,
        chunk_size: int,
    ) -> None:
        super().__init__(target)
        self.runner = runner
        self._model_spec = model_spec
        self._chunk_size = chunk_size
        self.reset()

    def reset(self) -> None:
        """Drop the state of all sequences."""
        self.runner.reset()
        self._blocks = BlockManager(self._model_spec)
        self._seqs: dict[int, _DraftSeq] = {}
        self._scratch_slots: list[int] = []  # copies of recurrent state that hold draft tokens

    def prepare(self, scheduler_output: SchedulerOutput) -> None:
        """Free the last step's scratch slots, and the blocks of sequences that draft no longer."""
        self.runner.layerwise_eval.max_active_bytes = self.target.layerwise_eval.max_active_bytes
        self._blocks.unpin()
        self._blocks.release(self._scratch_slots)
        self._scratch_slots = []
        for key in self._seqs.keys() - scheduler_output.drafted:
            self._blocks.release(blocks_of(self._seqs.pop(key).block_table))
        self._apply_block_changes()

    def propose(
        self, scheduled_seqs: Sequence[ScheduledSeq], sample: SampleDrafts
    ) -> dict[int, mx.array]:
        """Return the requested number of draft tokens for each sequence, by key, as lazy arrays.

        If the draft's KV lags for any sequence, prefill one chunk of it and return no tokens.
        """
        num_steps = max(scheduled.num_draft_tokens for scheduled in scheduled_seqs)
        states = [seq.sampling_state for seq in scheduled_seqs if seq.sampling_state]
        seqs = [self._seqs.setdefault(state.key, _DraftSeq(self._blocks.empty)) for state in states]
        for seq, state in zip(seqs, states, strict=True):
            lag = len(state.tokens) - seq.num_computed_tokens
            if lag > num_steps + 2:
                chunk = self._schedule_tokens(seq, state, min(lag - 1, self._chunk_size), 0)
                self.runner.forward([chunk])
                return {}

        # The first pass catches up on the accepted tokens, and yields the first draft token.
        catch_up = [
            self._schedule_tokens(
                seq, state, len(state.tokens) - seq.num_computed_tokens, num_steps
            )
            for seq, state in zip(seqs, states, strict=True)
        ]
        input_ids = mx.array([token for chunk in catch_up for token in chunk.tokens], mx.uint32)
        last_rows = [end - 1 for end in accumulate(len(chunk.tokens) for chunk in catch_up)]
        spans = spans_of(catch_up)
        logits = Selection(last_rows, len(input_ids)).take(self._forward(spans, input_ids))
        tokens_by_step = [sample(logits, [DraftRow(seq, 0) for seq in scheduled_seqs], None)]

        block_tables = self._scratch_tables([seq.block_table for seq in seqs], tokens_by_step[0])
        for step in range(num_steps - 1):
            spans = [
                Span(seq.num_computed_tokens + step, 1, block_table)
                for seq, block_table in zip(seqs, block_tables, strict=True)
            ]
            previous = tokens_by_step[-1]
            draft_rows = [DraftRow(seq, step + 1) for seq in scheduled_seqs]
            tokens_by_step.append(sample(self._forward(spans, previous), draft_rows, previous))
        draft_tokens = mx.stack(tokens_by_step, axis=1)
        return {
            scheduled.key: draft_tokens[row, : scheduled.num_draft_tokens]
            for row, scheduled in enumerate(scheduled_seqs)
        }

    def _schedule_tokens(
        self, seq: _DraftSeq, state: SamplingState, num_tokens: int, num_draft_tokens: int
    ) -> ScheduledSeq:
        """Schedule the next `num_tokens` of `seq`, with blocks for the draft tokens after them."""
        start = seq.num_computed_tokens
        seq.num_computed_tokens += num_tokens
        block_table = self._blocks.remove_skipped_blocks(seq.block_table, start)
        end = seq.num_computed_tokens + max(num_draft_tokens - 1, 0)  # the last is never an input
        seq.block_table = self._blocks.extend(
            block_table, end, max(end, len(state.tokens)), end - start
        )
        self._apply_block_changes()
        # Vocabularies are padded to different sizes, and MLX does not check an index.
        max_id = self._model_spec.vocab_size - 1
        tokens = [min(token, max_id) for token in state.tokens[start : seq.num_computed_tokens]]
        return ScheduledSeq(tokens, start, seq.block_table)

    def _forward(self, spans: Sequence[Span], input_ids: mx.array) -> mx.array:
        """Start one forward pass, and return a row of logits for each input token."""
        scheduled_seqs = [
            ScheduledSeq((), position, block_table, True, num_draft_tokens=num_tokens)
            for position, num_tokens, block_table in spans
        ]
        logits, pending_state = self.runner.forward(scheduled_seqs, input_ids)
        assert logits is not None
        mx.async_eval(logits, pending_state)
        return logits

    def _scratch_tables(
        self, block_tables: list[BlockTable], first_tokens: mx.array
    ) -> list[BlockTable]:
        """Return the block tables to write draft tokens into.

        Recurrent state cannot be rolled back, so draft tokens go into a copy of it. The copy is
        made after the pass that computes `first_tokens` has written the state.
        """
        if not self._model_spec.has_slots:
            return block_tables
        mx.eval(first_tokens)
        copies = [self._blocks.copy_slot(block_table) for block_table in block_tables]
        self._scratch_slots += [slot for copy in copies for slot in copy[RECURRENT_STATE]]
        self._apply_block_changes()
        return copies

    def _apply_block_changes(self) -> None:
        self.runner.apply(self._blocks.take_changes())
