"""The runner's short passes as CUDA graphs.

With all state behind addresses, a pass is a function of its tokens, positions and tables alone.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.graph import Argument, GraphCache
from launcher.engine.backends.cuda.graph.graph_cache import SLOWER
from launcher.engine.backends.cuda.tiling import MAX_REPLAYED_TOKENS
from launcher.engine.model.backend import Forward, ForwardPass, Start
from launcher.engine.model.forward_batch import ForwardBatch


def padded_rows(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, 32 and so on, so that few graphs are needed."""
    unit = 1 << max((rows - 1).bit_length() - 2, 0)
    return -(-rows // unit) * unit


class CudaGraphRunner:
    def __init__(self, forward: Forward, fuse: bool) -> None:
        def step(
            tokens: mx.array, positions: mx.array, *tables: mx.array, counts: Sequence[int]
        ) -> mx.array:
            return forward(tokens, ForwardBatch([], counts, True, positions), tables)

        self._replay, self._fuse = GraphCache(step, fuse), fuse
        self._prepared: set[tuple[int, ...]] = set()

    @property
    def fuses(self) -> bool:
        return self._fuse and self._replay.has_graphs

    @property
    def warnings(self) -> list[str]:
        return [SLOWER % reason for reason in self._replay.refusals]

    def rows_for(self, counts: Sequence[int]) -> int | None:
        if max(counts) > 1:
            return len(counts) if tuple(counts) in self._prepared else None
        rows = padded_rows(len(counts))
        return rows if rows <= MAX_REPLAYED_TOKENS else None

    def __call__(self, given: ForwardPass) -> mx.array:
        return _unpadded(self._replay(*_arguments(given), counts=_counts(given)), given)

    def ahead(self, given: ForwardPass) -> Start | None:
        like, *tables = _arguments(given)
        if not (recording := self._replay.recording(like, *tables, counts=_counts(given))):
            return None
        padded = np.zeros(like.nbytes, np.uint8)

        def start(fed: np.ndarray) -> mx.array:
            padded[: fed.nbytes] = fed.view(np.uint8)
            return _unpadded(recording(padded, *tables), given)

        return start

    def upload(self, values: np.ndarray) -> mx.array:
        return self._replay.upload(values)

    def download(self, array: mx.array) -> np.ndarray:
        return self._replay.download(array)

    def prepare(self, given: ForwardPass) -> None:
        if self._replay.recording(*_arguments(given), counts=_counts(given)):
            self._prepared.add(_counts(given))

    def check(self, fresh: Callable[[], ForwardPass], rows: int) -> None:
        self._replay.check(lambda: _arguments(fresh()), counts=(1,) * rows)


def _unpadded(output: mx.array, given: ForwardPass) -> mx.array:
    return output if len(output) == len(given.tokens) else output[: len(given.tokens)]


def _counts(given: ForwardPass) -> tuple[int, ...]:
    """As the model sees them: a row of padding has a token too."""
    return tuple(count or 1 for count in given.layout.query_lens)


def _arguments(given: ForwardPass) -> list[Argument]:
    tokens, layout, tables = given
    spans = zip(layout.context_lens, _counts(given), strict=True)
    positions = np.array([past + n for past, count in spans for n in range(count)], np.int32)
    if missing := len(positions) - len(tokens):
        tokens = mx.pad(tokens, [(0, missing), (0, 0)][: tokens.ndim])
    # A stage of a pipeline takes a row of hidden state in place of each token.
    return [tokens if tokens.ndim > 1 else tokens.astype(mx.uint32), positions, *tables]
