"""Letting a draft model guess tokens, which the model then checks in one pass."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.scheduler_output import BlockTable, SamplingState, ScheduledSeq
from launcher.engine.sample.sampler import gather_rows
from launcher.engine.scheduling.blocks import BlockManager, blocks_of
from launcher.memory.model_spec import RECURRENT_STATE, ModelSpec


@dataclass
class _Drafted:
    table: BlockTable
    length: int = 0  # the tokens that its blocks hold, without any guess


class DraftModelProposer:
    def __init__(self, runner: ModelRunner, shape: ModelSpec, vocab: int, chunk: int) -> None:
        self.runner, self._shape, self._vocab, self._chunk = runner, shape, vocab, chunk
        self.reset()

    def reset(self) -> None:
        self.runner.reset()
        self._blocks = BlockManager(self._shape)
        self._rows: dict[int, _Drafted] = {}
        self._spoilt: list[int] = []  # copies of slots that have seen guesses

    def keep_only(self, keys: Collection[int]) -> None:
        self._blocks.unpin()
        self._blocks.release(self._spoilt)
        self._spoilt = []
        for key in self._rows.keys() - keys:
            self._blocks.release(blocks_of(self._rows.pop(key).table))
        self._apply()

    def propose(self, wanted: list[tuple[SamplingState, int]]) -> dict[int, mx.array]:
        """Lazy tokens by key. One that is far behind reads a chunk, and no one gets any."""
        count = max(number for _, number in wanted)
        rows = [self._rows.setdefault(c.key, _Drafted(self._blocks.empty)) for c, _ in wanted]
        choices = [choice for choice, _ in wanted]
        for row, choice in zip(rows, choices, strict=True):
            if (behind := len(choice.tokens) - row.length) > count + 2:
                self.runner.forward([self._read(row, choice, min(behind - 1, self._chunk), 0)])
                return {}
        first = [
            self._read(row, choice, len(choice.tokens) - row.length, count)
            for row, choice in zip(rows, choices, strict=True)
        ]
        fed = mx.array([token for work in first for token in work.tokens], mx.uint32)
        lasts = [end - 1 for end in accumulate(len(work.tokens) for work in first)]
        columns = [self._best([(w.position, w.length, w.block_table) for w in first], fed, lasts)]
        tables = self._for_guesses([row.table for row in rows], columns[0])
        for step in range(count - 1):
            places = [(r.length + step, 1, table) for r, table in zip(rows, tables, strict=True)]
            columns.append(self._best(places, columns[-1], None))
        guesses = mx.stack(columns, axis=1)
        return {choice.key: guesses[row, :number] for row, (choice, number) in enumerate(wanted)}

    def _read(self, row: _Drafted, choice: SamplingState, count: int, ahead: int) -> ScheduledSeq:
        """Work for its next tokens, with blocks for `ahead` guesses after them."""
        start, row.length = row.length, row.length + count
        table, end = (
            self._blocks.remove_skipped_blocks(row.table, start),
            row.length + max(ahead - 1, 0),
        )
        row.table = self._blocks.extend(table, end, max(end, len(choice.tokens)), end - start)
        self._apply()
        # Vocabularies are padded to different sizes, and MLX does not check an index.
        last = self._shape.vocab_size - 1
        return ScheduledSeq(
            [min(t, last) for t in choice.tokens[start : row.length]], start, row.table
        )

    def _best(
        self, places: list[tuple[int, int, BlockTable]], fed: mx.array, lasts: list[int] | None
    ) -> mx.array:
        work = [
            ScheduledSeq((), position, table, True, num_draft_tokens=count)
            for position, count, table in places
        ]
        logits, unsettled = self.runner.forward(work, fed)
        assert logits is not None
        best = mx.argmax(logits[:, : self._vocab], axis=-1)
        best = best if lasts is None else gather_rows(best, mx.array(lasts)).astype(mx.uint32)
        mx.async_eval(best, unsettled)
        return best

    def _for_guesses(self, tables: list[BlockTable], written: mx.array) -> list[BlockTable]:
        if not self._shape.has_slots:
            return tables
        mx.eval(written)
        copies = [self._blocks.copy_slot(table) for table in tables]
        self._spoilt += [slot for table in copies for slot in table[RECURRENT_STATE]]
        self._apply()
        return copies

    def _apply(self) -> None:
        self.runner.apply(self._blocks.take_changes())
