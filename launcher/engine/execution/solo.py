"""One sequence on a runner that no scheduler drives: the draft model's, or a measurement's."""

from collections.abc import Sequence

import mlx.core as mx

from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.step import Work
from launcher.engine.scheduling.blocks import BlockManager
from launcher.planning.shape import ModelShape


class Solo:
    """`ModelRunner.reset` frees what it holds."""

    def __init__(self, runner: ModelRunner, shape: ModelShape) -> None:
        self.length = 0  # lowering it takes tokens back, as far as the last `reserve`
        self._runner, self._blocks = runner, BlockManager(shape)
        self._table = self._blocks.empty

    def reserve(self, tokens: int, capacity: int = 0) -> None:
        """Make room for so many more tokens. Full attention gets `capacity` at once."""
        end = self.length + tokens
        table = self._blocks.slide(self._table, self.length)
        self._table = self._blocks.extend(table, end, max(capacity, end), tokens)
        self._runner.apply(self._blocks.take_changes())

    def read(self, tokens: Sequence[int]) -> None:
        self.length += len(tokens)
        self._runner.forward([Work(tokens, self.length - len(tokens), self._table)])

    def logits_after(self, tokens: mx.array) -> mx.array:
        """Lazy, with a row for each of the tokens."""
        work = Work((), self.length, self._table, wants_logits=True, guesses=len(tokens))
        self.length += len(tokens)
        logits, unsettled = self._runner.forward([work], tokens)
        mx.async_eval(unsettled)
        return logits
