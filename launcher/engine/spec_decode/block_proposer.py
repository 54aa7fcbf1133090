"""Propose draft tokens with a head that fills in a whole block of them in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from launcher.engine.model.backend import ForwardPass, GraphRunner
from launcher.engine.model.cache_adapters import AttentionView, CausalMaskSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.selection import Selection
from launcher.engine.protocol.scheduler_output import MAX_CHECKED_TOKENS, BlockTable, ScheduledSeq
from launcher.engine.sample.batch_sampler import DraftRow
from launcher.engine.spec_decode.head_proposer import DecodeStep, HeadProposer
from launcher.engine.spec_decode.head_runner import HeadRunner, Span, spans_of
from launcher.engine.spec_decode.proposer import SampleDrafts
from launcher.memory.model_spec import PAGE_TOKENS


def block_length(num_seqs: int, max_depth: int) -> int:
    """Return a block's tokens in a batch of this size. It is fixed, so that few graphs suffice."""
    return min(1 + max_depth, MAX_CHECKED_TOKENS // num_seqs)


@dataclass(eq=False)
class _WholeBlockView(AttentionView):
    """Lets each token of a block attend to the whole block, with the stores' causal attention.

    The block's queries become further heads of its last token, which sees all of it.
    """

    layout: ForwardBatch
    block_view: AttentionView
    last_token_view: AttentionView

    def write(self, keys: mx.array, values: mx.array) -> Any:
        return self.block_view.write(keys, values)

    def attend(
        self,
        written: Any,
        q: mx.array,
        scale: float,
        mask: CausalMaskSpec | None,
        sinks: mx.array | None,
    ) -> mx.array:
        num_seqs = len(self.layout.query_lens)
        length = self.layout.query_lens[0]
        num_heads = q.shape[1]
        if mask and mask.window:  # the window is counted from the block's first token
            mask = replace(mask, window=mask.window + length - 1)
        by_head = q.reshape(num_seqs, length, num_heads, -1).swapaxes(1, 2)
        folded = by_head.reshape(num_seqs, num_heads * length, 1, -1)
        output = self.last_token_view.attend(written, folded, scale, mask, sinks)
        by_token = output.reshape(num_seqs, num_heads, length, -1).swapaxes(1, 2)
        return by_token.reshape(num_seqs * length, num_heads, 1, -1)


class BlockRunner(HeadRunner):
    """Runs a `BlockHead`. A block's KV lies where the context's will later overwrite it."""

    def fill(self, spans: Sequence[Span], first_tokens: Sequence[int]) -> mx.array:
        """Start drafting blocks of equal length. Return a row of logits for each token."""
        forward_pass = self._block_pass(spans, first_tokens)
        if self.graph_runner and self.graph_runner.rows_for(forward_pass.layout.query_lens):
            logits = self.graph_runner(forward_pass)
        else:
            logits = self._run_joined(*forward_pass)
        mx.async_eval(logits)
        return logits

    def _capture(
        self,
        graph_runner: GraphRunner,
        block_table: BlockTable,
        max_num_seqs: int,
        max_depth: int,
        max_query_len: int,
    ) -> None:
        sizes = range(1, min(max_num_seqs, MAX_CHECKED_TOKENS // 2) + 1)
        batches = [[Span(0, block_length(size, max_depth), block_table)] * size for size in sizes]
        for spans in sorted(batches, key=lambda spans: -len(spans) * spans[0].length):
            graph_runner.prepare(self._block_pass(spans, [0] * len(spans)))

    def _plain_pass(self, spans: Sequence[Span], tokens: mx.array, hidden: mx.array) -> ForwardPass:
        return self._block_pass(spans, [0] * len(spans))

    def _block_pass(self, spans: Sequence[Span], first_tokens: Sequence[int]) -> ForwardPass:
        """Return a pass with each store's metadata for the blocks, then for their last tokens."""
        masks = [self.head.mask_token] * (spans[0].length - 1)
        token_ids = [token for first in first_tokens for token in (first, *masks)]
        upload = self.graph_runner.upload if self.graph_runner else mx.array
        tokens = upload(np.array(token_ids, np.uint32))
        blocks = replace(self._batch_of(spans), packed=True)
        metadata = [*self._metadata(blocks, spans), *self._metadata(_last_tokens(blocks), spans)]
        return ForwardPass(tokens, blocks, metadata)

    def _run_joined(
        self, tokens: mx.array, forward_batch: ForwardBatch, metadata: Sequence[Any]
    ) -> mx.array:
        """Return only the logits: no hidden state of a block is used again."""
        num_stores = len(metadata) // 2
        views = self._as_head_takes(self._layer_caches(forward_batch, metadata[:num_stores]))
        if not self.head.is_causal:
            last_caches = self._layer_caches(_last_tokens(forward_batch), metadata[num_stores:])
            views = [
                _WholeBlockView(forward_batch, view, last.cache)
                for view, last in zip(views, last_caches, strict=True)
            ]
        return self.head.fill_block(forward_batch.shaped(tokens), views).reshape(len(tokens), -1)


def _last_tokens(blocks: ForwardBatch) -> ForwardBatch:
    """Return the batch of each block's last token."""
    context_lens = [position + blocks.query_lens[0] - 1 for position in blocks.context_lens]
    return replace(blocks, context_lens=context_lens, query_lens=[1] * len(blocks.query_lens))


class BlockProposer(HeadProposer):
    """Drafts from the head's KV and a sequence's last token alone."""

    runner: BlockRunner

    def __init__(self, runner: BlockRunner, max_depth: int) -> None:
        super().__init__(runner)
        self._max_depth = max_depth

    def propose(
        self, scheduled_seqs: Sequence[ScheduledSeq], sample: SampleDrafts
    ) -> dict[int, mx.array]:
        seqs = list(filter(self._has_pages_for_block, scheduled_seqs))
        if not seqs:
            return {}
        length = block_length(len(seqs), self._max_depth)
        spans = [Span(seq.position, length, seq.block_table) for seq in seqs]
        logits = self.runner.fill(spans, [seq.tokens[-1] for seq in seqs])
        # A block's first row is that of the token which is already known.
        draft_rows = {
            index * length + 1 + depth: DraftRow(seq, depth)
            for index, seq in enumerate(seqs)
            for depth in range(seq.num_draft_tokens)
        }
        wanted_logits = Selection(list(draft_rows), len(logits)).take(logits)
        drafts = sample(wanted_logits, list(draft_rows.values()), None)
        ends = accumulate(seq.num_draft_tokens for seq in seqs)
        return {
            seq.key: drafts[end - seq.num_draft_tokens : end]
            for seq, end in zip(seqs, ends, strict=True)
        }

    def _has_pages_for_block(self, seq: ScheduledSeq) -> bool:
        num_pages = min(len(seq.block_table[store.layer.pool]) for store in self.runner.stores)
        return seq.position + self._max_depth < num_pages * PAGE_TOKENS

    def _predict_all_rows(self, step: DecodeStep) -> None:
        """Only store the rows' KV: a block is drafted from no earlier prediction."""
        mx.async_eval(self.runner.write(spans_of(step.seqs), step.sampled, step.hidden))

    def _predict_accepted_rows(self, step: DecodeStep, drafting: Sequence[ScheduledSeq]) -> None:
        """Do nothing, since the rows' KV is stored."""
