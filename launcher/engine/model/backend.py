"""What the model runner asks of a backend, and of the stores that a backend makes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch

Blocks = Sequence[int]  # one sequence's, in the store's pool


class LayerCache(NamedTuple):
    """One layer's state during one pass."""

    cache: Any  # what the model is given
    # State that the layer's output may not depend on. Left lazy, it would pile up as a graph.
    pending_state: Callable[[], list[mx.array]] = list
    # All that the layer has written, where that can be had without its output.
    written: Callable[[], list[mx.array]] | None = None


class KVCachePool(Protocol):
    """The tensors behind the scheduler's blocks, for layers that are alike.

    A store knows no sequence and no length. Sequences share a prefix by naming the same blocks, a
    snapshot is a block saved and restored to another, and pages roll back when a pass names an
    earlier position. A block takes the bytes that `ModelShape` says.
    """

    def allocate(self, blocks: Blocks) -> None:
        """Make those of a sequence's blocks that do not exist yet."""

    def free(self, blocks: Collection[int]) -> None:
        """Blocks of other stores are passed over."""

    def save(self, block: int) -> Iterator[Any]:
        """Its contents, a piece at a time."""

    def restore(self, block: int, saved: Iterable[Any]) -> None: ...

    def build_metadata(self, layout: ForwardBatch, blocks: Sequence[Blocks]) -> Any:
        """The host's work for a pass: where each sequence reads and writes.

        A replayed pass may end in padding: sequences with no tokens and no blocks.
        """

    def layer_caches(self, layout: ForwardBatch, located: Any) -> list[LayerCache]: ...


@runtime_checkable
class PaddedKVCachePool(Protocol):
    """A store that keeps sequences in the lanes of shared arrays, with some space empty."""

    def allocate_padded(self, grown: Sequence[Blocks], spare: int) -> None:
        """Hold these sequences' blocks, and from now on no more than `spare` blocks beside them."""

    def lane_of(self, blocks: Blocks) -> tuple[int, ...]:
        """A decode step takes the fewest operations with its rows in this order."""


Upload = Callable[[np.ndarray], mx.array]
Download = Callable[[mx.array], np.ndarray]
Start = Callable[[np.ndarray], mx.array]  # runs a pass on the bytes of its input
StoreType = Callable[[Sequence[LayerCacheSpec]], KVCachePool]
Forward = Callable[[mx.array, ForwardBatch, Sequence[Any]], mx.array]  # from each store's `located`


class ForwardPass(NamedTuple):
    tokens: mx.array
    layout: ForwardBatch
    metadata: Sequence[Any]


class GraphRunner(Protocol):
    """A faster equal of `Forward`, for short passes of a few shapes."""

    @property
    def fuses(self) -> bool: ...

    @property
    def warnings(self) -> Sequence[str]:
        """Why some passes run in a slower way."""

    def rows_for(self, counts: Sequence[int]) -> int | None:
        """How many sequences a pass must be padded to, or None if it is not replayed."""

    def __call__(self, given: ForwardPass) -> mx.array: ...

    def ahead(self, given: ForwardPass) -> Start | None:
        """Do the host's work for a pass now. Of its tokens only the shape and type count."""

    def upload(self, values: np.ndarray) -> mx.array:
        """Like `mx.array`, for values that the device reads once, in this step."""

    def download(self, array: mx.array) -> np.ndarray:
        """Its bytes, once they are computed. Unlike reading it, this leaves its buffer in place."""

    def prepare(self, given: ForwardPass) -> None:
        """Get ready for passes of this shape. The largest comes first."""

    def check(self, fresh: Callable[[], ForwardPass], rows: int) -> None:
        """Compare with `Forward`. Each call of `fresh` gives the same decode step on new state."""


@dataclass(frozen=True)
class Declined:
    reason: str


class Backend(Protocol):
    @property
    def prefers_packed(self) -> bool:
        """Even for one sequence."""

    def prepare(self, model: nn.Module, structure: CacheLayout) -> None:
        """Put its own products in place of the model's."""

    def store_for(self, layer: LayerCacheSpec) -> StoreType | Declined: ...

    def replay(self, forward: Forward, stores: Sequence[KVCachePool]) -> GraphRunner | Declined: ...
