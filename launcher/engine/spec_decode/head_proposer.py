"""Propose draft tokens with a head that predicts them one at a time.

At position i the head takes the model's hidden state for token i, and token i + 1, and predicts
token i + 2. So the row of the last accepted token gives the first draft token of the next step.
What rejected rows write to the head's KV is overwritten later.

With graphs, a step is so short that the host's time counts, so the head drafts ahead. It runs on
every row of a verification, and the device picks each sequence's accepted row and drafts on from
there. Meanwhile the host reads the verification and launches the next one. Without graphs, the head
waits to learn which row it needs.

A cached prefix ends in one entry of the head's KV that was computed with the token that followed it
then. If another follows now, that entry is slightly off, which can only cost some acceptance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from launcher.engine.model.runner import ForwardOutput
from launcher.engine.model.selection import Selection
from launcher.engine.protocol.scheduler_output import NULL_BLOCK, ScheduledSeq, SchedulerOutput
from launcher.engine.sample.batch_sampler import DraftRow, SampleChain
from launcher.engine.spec_decode.head_runner import HeadRunner, Prediction, Span, spans_of
from launcher.engine.spec_decode.proposer import ChainSampler, Proposer, SampleDrafts
from launcher.memory.model_spec import HEAD_BACKLOG_TOKENS, PAGE_TOKENS

_NO_GRAPH = "The draft head runs slower, not as one CUDA graph, because a layer has no kernel."


class DecodeStep(NamedTuple):
    """A step's decoding sequences, with the hidden state and the sampled token of each row."""

    seqs: Sequence[ScheduledSeq]
    hidden: mx.array
    sampled: mx.array

    @property
    def rows(self) -> dict[tuple[int, int], int]:
        """The index of each row, by its sequence's key and its position."""
        places = (
            (seq.key, seq.position + offset) for seq in self.seqs for offset in range(seq.length)
        )
        return {place: row for row, place in enumerate(places)}


class DraftedAhead(NamedTuple):
    """The next step's input for the sequences of a verification."""

    keys: list[int]
    input_ids: mx.array  # a row for each: its last sampled token, and its draft tokens


class HeadProposer(Proposer):
    """Keeps a head's KV level with the model's, and drafts from the model's hidden states.

    While nothing is drafted, steps wait in a backlog, and the head takes many of them in one pass.
    """

    runner: HeadRunner

    def __init__(self, runner: HeadRunner) -> None:
        super().__init__(runner.target)
        self.runner = runner
        self.reset()

    @property
    def warnings(self) -> Sequence[str]:
        if graph_runner := self.runner.graph_runner:
            return [f"In the draft head: {warning}" for warning in graph_runner.warnings]
        return [_NO_GRAPH] if self.target.graph_runner else []

    def reset(self) -> None:
        self._hidden: mx.array | None = None  # of the rows that are being sampled
        self._backlog: list[DecodeStep] = []  # one step, or several plain steps of one batch
        self._prediction: Prediction | None = None  # for rows of the last decode step
        self._rows: dict[tuple[int, int], int] = {}  # its rows, by key and position
        self._verification: DecodeStep | None = None  # between `observe` and `draft_ahead`
        self._next_depth = 0
        self._ahead: DraftedAhead | None = None  # takes the place of the prediction

    def prepare(self, scheduler_output: SchedulerOutput) -> None:
        """Work off the backlog, while the blocks that it refers to are still its sequences'."""
        self._next_depth = scheduler_output.next_draft_depth
        if self._backlog:
            last_step = self._backlog[-1]
            self._write_backlog()
            drafting = [seq for seq in scheduler_output.scheduled_seqs if seq.needs_proposal]
            self._predict_accepted_rows(last_step, drafting)
        if scheduler_output.blocks.freed or scheduler_output.blocks.copies:
            mx.synchronize()  # kernels write blocks by their addresses, which MLX cannot see

    def forward(
        self, scheduled_seqs: Sequence[ScheduledSeq], input_ids: mx.array | None
    ) -> ForwardOutput:
        """Run the model, pass prefill chunks through the head, and keep other hidden states."""
        if chunks := [seq for seq in scheduled_seqs if not seq.wants_logits]:
            self._write_prompt(chunks, self.target.forward_with_hidden(chunks)[1])
        with_logits = [seq for seq in scheduled_seqs if seq.wants_logits]
        output, hidden = self.target.forward_with_hidden(with_logits, input_ids)
        if any(seq.prompt_logprobs_for for seq in with_logits):
            self._write_prompt(with_logits, hidden)
        else:
            self._hidden = hidden
        return output

    def observe(self, scheduled_seqs: Sequence[ScheduledSeq], sampled: mx.array) -> None:
        hidden = self._hidden
        assert hidden is not None
        self._hidden = self._prediction = self._ahead = None
        self._rows = {}
        if self.runner.graph_runner and any(seq.num_draft_tokens for seq in scheduled_seqs):
            self._predict_all_rows(DecodeStep(scheduled_seqs, hidden, sampled))
            return
        if (len(self._backlog) + 1) * len(scheduled_seqs) > HEAD_BACKLOG_TOKENS:
            self._write_backlog()
        hidden = mx.contiguous(hidden)  # a slice of a graph's output would keep the logits alive
        mx.async_eval(hidden)
        self._backlog.append(DecodeStep(scheduled_seqs, hidden, sampled))

    def draft_ahead(self, input_ids: mx.array, chain_sampler: ChainSampler) -> None:
        step, self._verification = self._verification, None
        graph_runner = self.runner.graph_runner
        depth = self._next_depth
        if not (step and graph_runner and self._prediction and depth):
            return
        next_seqs = [  # as they will be if no token is rejected
            seq._replace(position=seq.position + seq.length, num_draft_tokens=depth)
            for seq in step.seqs
        ]
        if not all(map(self._has_pages_for_drafts, next_seqs)):
            return
        query_lens = [seq.length for seq in step.seqs]
        acceptance = graph_runner.accept(input_ids, step.sampled, query_lens, depth - 1)
        prediction = Prediction(
            *(graph_runner.take_rows(array, acceptance.rows) for array in self._prediction)
        )
        self._prediction = None
        sample = chain_sampler(next_seqs, acceptance)
        drafts = self._draft(next_seqs, prediction, depth, sample, acceptance.num_rejected)
        columns = [acceptance.tokens[:, -1:], *(tokens[:, None] for tokens in drafts)]
        self._ahead = DraftedAhead([seq.key for seq in step.seqs], mx.concatenate(columns, axis=1))
        mx.async_eval(self._ahead.input_ids)

    def ready_inputs(self, scheduled_seqs: Sequence[ScheduledSeq]) -> mx.array | None:
        if not self._ahead:
            return None
        keys, input_ids = self._ahead
        ready_keys = [
            seq.key
            for seq in scheduled_seqs
            if seq.needs_proposal and seq.length == input_ids.shape[1] and self._has_prediction(seq)
        ]
        is_same_batch = ready_keys == keys and len(keys) == len(scheduled_seqs)
        return input_ids.flatten() if is_same_batch else None

    def propose(
        self, scheduled_seqs: Sequence[ScheduledSeq], sample: SampleDrafts
    ) -> dict[int, mx.array]:
        """Draft for the sequences that decoded in the last step. No token is read by the host."""
        seqs = list(filter(self._has_prediction, scheduled_seqs))
        if self._ahead:
            keys, input_ids = self._ahead
            return {seq.key: input_ids[keys.index(seq.key), 1 : seq.length] for seq in seqs}
        if not (seqs and self._prediction):
            return {}
        depth = 1
        if all(map(self._has_window_pages, seqs)):
            depth = max(seq.num_draft_tokens for seq in seqs)
        rows = [self._rows[seq.key, seq.position - 1] for seq in seqs]
        prediction = Prediction(*map(Selection(rows, len(self._rows)).take, self._prediction))

        def sample_next(logits: mx.array, drafts: Sequence[mx.array]) -> mx.array:
            draft_rows = [DraftRow(seq, len(drafts)) for seq in seqs]
            return sample(logits, draft_rows, drafts[-1] if drafts else None)

        drafts = mx.stack(self._draft(seqs, prediction, depth, sample_next), axis=1)
        return {seq.key: drafts[row, : seq.num_draft_tokens] for row, seq in enumerate(seqs)}

    def _draft(
        self,
        seqs: Sequence[ScheduledSeq],
        prediction: Prediction,
        depth: int,
        sample: SampleChain,
        num_rejected: mx.array | None = None,
    ) -> list[mx.array]:
        """Return the draft tokens at each depth, given the prediction of each sequence's first."""
        drafts = [sample(prediction.logits, [])]
        for step in range(depth - 1):
            spans = [Span(self._position(seq, step), 1, seq.block_table) for seq in seqs]
            prediction = self.runner.predict(spans, drafts[-1], prediction.hidden, num_rejected)
            drafts.append(sample(prediction.logits, drafts))
        return drafts

    def _has_prediction(self, seq: ScheduledSeq) -> bool:
        """Return whether `seq` goes on from a row for which the head has made a prediction."""
        return (seq.key, seq.position - 1) in self._rows

    def _has_pages_for_drafts(self, seq: ScheduledSeq) -> bool:
        """Return whether the blocks of `seq` reach to the position of the head's last pass."""
        last_page = self._position(seq, seq.num_draft_tokens - 2) // PAGE_TOKENS
        pools = (store.layer.pool for store in self.runner.stores)
        return all(pool.paged and last_page < len(seq.block_table[pool]) for pool in pools)

    def _position(self, seq: ScheduledSeq, step: int) -> int:
        """Return where the head runs for a draft token after the first.

        A head without KV stays at the last position for which the model has some. A sequence that
        needs fewer tokens than others stays within the blocks that it has.
        """
        if not self.runner.keeps_kv:
            return seq.position - 1
        return seq.position + min(step, seq.num_draft_tokens)

    def _has_window_pages(self, seq: ScheduledSeq) -> bool:
        """Return False if a further pass would read a page that has just left a sliding window."""
        position = self._position(seq, 0)
        pools = (store.layer.pool for store in self.runner.stores)
        pages = (
            seq.block_table[pool][pool.first_visible(position) // PAGE_TOKENS] for pool in pools
        )
        return NULL_BLOCK not in pages

    def _predict_all_rows(self, step: DecodeStep) -> None:
        """Run the head on a step's rows, so that drafting can start from any of them."""
        self._prediction = self.runner.predict(spans_of(step.seqs), step.sampled, step.hidden)
        self._rows = step.rows
        self._verification = step

    def _predict_accepted_rows(self, step: DecodeStep, drafting: Sequence[ScheduledSeq]) -> None:
        """Run the head on the rows of a step from which these sequences go on."""
        rows = step.rows
        places = [place for seq in drafting if (place := (seq.key, seq.position - 1)) in rows]
        if not places:
            return
        block_tables = {seq.key: seq.block_table for seq in step.seqs}
        spans = [Span(position, 1, block_tables[key]) for key, position in places]
        accepted = Selection([rows[place] for place in places], len(rows))
        inputs = accepted.take(step.sampled), accepted.take(step.hidden)
        self._prediction = self.runner.predict(spans, *inputs)
        self._rows = {place: row for row, place in enumerate(places)}

    def _write_prompt(self, chunks: Sequence[ScheduledSeq], hidden: mx.array | None) -> None:
        if self.runner.keeps_kv and hidden is not None:
            following = [token for seq in chunks for token in (*seq.tokens[1:], seq.next_token)]
            mx.eval(self.runner.write(spans_of(chunks), mx.array(following, mx.uint32), hidden))

    def _write_backlog(self) -> None:
        steps = self._backlog
        self._backlog = []
        if not (steps and self.runner.keeps_kv):
            return
        spans = [span._replace(length=span.length * len(steps)) for span in spans_of(steps[0].seqs)]
        sampled = mx.stack([step.sampled for step in steps], axis=1).flatten()
        hidden = mx.stack([step.hidden for step in steps], axis=1).flatten(0, 1)
        mx.async_eval(self.runner.write(spans, sampled, hidden))
