"""The interfaces between the model runner and a backend.

A backend replaces modules of the model with faster ones, makes the stores (`KVCachePool`) that hold
the KV cache and the recurrent state, and samples.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.cache_specs import CacheLayout, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.sampling import Acceptance, Readable, Sampler

Blocks = Sequence[int]  # one sequence's block table, for the KV cache group of one store

Optimization = Literal[
    "matmul kernels",  # linear layers run on a backend's own kernels
    "merged projections",  # layers that share an input, such as q, k and v, run as one matmul
    "gated MLP",  # an MLP's gate, up projection and activation run as one kernel
    "gated experts",  # the same for a layer of experts
    "MoE routing",  # a MoE block's router and weighted sum run on kernels
    "gated delta prefill",  # such a layer's convolution, activations and norms take two kernels
    "compiled MLP",  # a block's stateless part runs under `mx.compile`
]


class LayerCache(NamedTuple):
    """One layer's cache during one forward pass."""

    cache: Any  # the object that the model gets as this layer's `cache` argument
    # Returns state that must be evaluated with the output, which may not depend on it. Left lazy,
    # that state would grow into an ever longer graph.
    pending_state: Callable[[], list[mx.array]] = list
    # Returns all that the layer has written, if that can be evaluated without the layer's output.
    written: Callable[[], list[mx.array]] | None = None


class KVCachePool(Protocol):
    """A store: the tensors behind the scheduler's blocks, for layers with equal `LayerCacheSpec`s.

    A store keeps no record of sequences or their lengths. Sequences share a prefix by naming the
    same blocks. A snapshot is a block that is saved and then restored into another. KV is rolled
    back simply by running a pass at an earlier position. `ModelSpec` gives a block's size in bytes.
    """

    layer: LayerCacheSpec  # describes each of the store's layers
    uses_kernels: bool  # it runs on a backend's own kernels, which are checked at start-up

    def allocate(self, blocks: Blocks) -> None:
        """Allocate those of a sequence's blocks that do not exist yet."""

    def free(self, blocks: Collection[int]) -> None:
        """Free these blocks, ignoring any that belong to another store."""

    def save(self, block: int) -> Iterator[Any]:
        """Yield a copy of a block's contents, one piece at a time."""

    def restore(self, block: int, saved: Iterable[Any]) -> None:
        """Overwrite a block with the pieces that `save` yielded."""

    def build_metadata(self, forward_batch: ForwardBatch, block_tables: Sequence[Blocks]) -> Any:
        """Work out on the host where each sequence of a pass reads and writes.

        A batch for a captured graph may end in padding: sequences with no tokens and no blocks.
        """

    def layer_caches(self, forward_batch: ForwardBatch, metadata: Any) -> list[LayerCache]:
        """Return each layer's cache for one pass, given the result of `build_metadata`."""


@runtime_checkable
class PaddedKVCachePool(Protocol):
    """A store that keeps each sequence in a lane of a shared array, and so holds some padding."""

    def allocate_padded(self, grown: Sequence[Blocks], num_spare_blocks: int) -> None:
        """Allocate the new blocks of these block tables, and limit the padding from now on."""

    def zero_padding(self) -> None:
        """Wipe what freed blocks have left where a sequence may read it under a mask."""

    def lane_of(self, blocks: Blocks) -> tuple[int, ...]:
        """Return a sequence's sort key. A decode batch in this order takes fewest operations."""


@runtime_checkable
class RollbackKVCachePool(Protocol):
    """A store of recurrent state that can take a pass's draft tokens back."""

    def commit(self, num_accepted: Mapping[int, int]) -> None:
        """Keep only this many of the draft tokens of each slot's last pass.

        Call it before the next pass. A slot that is used without a commit keeps all its tokens.
        """


Start = Callable[[np.ndarray], mx.array]  # runs a prepared pass, given the bytes of its input
StoreType = Callable[[Sequence[LayerCacheSpec]], KVCachePool]
# Computes logits from the tokens, the batch, and the metadata of each store.
Forward = Callable[[mx.array, ForwardBatch, Sequence[Any]], mx.array]
# The same, and also returns the hidden states if the runner has a `HiddenTap`.
TappedForward = Callable[[mx.array, ForwardBatch, Sequence[Any]], tuple[mx.array, mx.array | None]]


class ForwardPass(NamedTuple):
    """The arguments of one call of `Forward`."""

    tokens: mx.array
    layout: ForwardBatch
    metadata: Sequence[Any]


class GraphRunner(Protocol):
    """Replays captured graphs in place of `Forward`, for short passes of a few shapes."""

    @property
    def fuses(self) -> bool:
        """Whether small operations are fused inside the graphs."""

    @property
    def warnings(self) -> Sequence[str]:
        """The reasons why some passes take a slower path."""

    def rows_for(self, query_lens: Sequence[int]) -> int | None:
        """Return the batch size that a pass must be padded to, or None if it has no graph."""

    def __call__(self, forward_pass: ForwardPass) -> mx.array:
        """Run a padded pass, and return its logits."""

    def ahead(self, forward_pass: ForwardPass) -> Start:
        """Do the host's work for a pass early. Only the shape and dtype of its tokens are used."""

    def upload(self, values: np.ndarray) -> mx.array:
        """Copy values to the device like `mx.array`, but into memory that kernels read quickly."""

    def download(self, array: mx.array) -> np.ndarray:
        """Wait for an array and return its bytes. Unlike a read, this does not move its buffer."""

    def start_download(self, array: mx.array) -> Readable:
        """Start copying an array to the host. Reading the copy waits for no later work."""

    def accept(
        self, input_ids: mx.array, sampled: mx.array, query_lens: Sequence[int], num_spare: int
    ) -> Acceptance:
        """Verify draft tokens on the device, given each row's input and its sampled token.

        The result's `tokens` have `num_spare` more columns than the longest sequence has rows.
        """

    def take_rows(self, matrix: mx.array, rows: mx.array) -> mx.array:
        """Return `matrix[rows]`, quickly even if the rows are as long as the vocabulary."""

    def prepare(self, forward_pass: ForwardPass) -> None:
        """Capture the graph for passes of this shape. Call this for the largest shape first."""

    def capture_lazily(self) -> None:
        """From now on, capture each shape but the first when it is first used, and skip `check`."""

    def check(self, make_pass: Callable[[], ForwardPass], num_seqs: int) -> None:
        """Compare a graph with `Forward`. `make_pass` gives the same decode step on fresh state."""


@dataclass(frozen=True)
class Declined:
    """A backend's answer that it does not support something. `launch explain` shows the reason."""

    reason: str


class Backend(Protocol):
    """One implementation of matmuls and caches. The runner asks each backend in turn."""

    @property
    def prefers_packed(self) -> bool:
        """Whether even a single sequence should run as a packed batch."""

    def prepare(self, model: nn.Module, cache_layout: CacheLayout) -> None:
        """Replace modules of the model with faster ones. This cannot be undone."""

    def optimizations(self, model: nn.Module) -> Iterable[Optimization]:
        """Inspect a prepared model, and name what this backend has applied to each module."""

    def store_for(self, layer: LayerCacheSpec) -> StoreType | Declined:
        """Choose the class of store for a layer. No kernel runs."""

    def replay(self, forward: Forward, stores: Sequence[KVCachePool]) -> GraphRunner | Declined:
        """Make a runner that captures `forward` as graphs and replays them."""

    def sampler(self) -> Sampler | Declined:
        """Return the function that samples tokens from logits. No kernel runs."""


@runtime_checkable
class TapingBackend(Protocol):
    """A backend that replays short passes as they come, with no padding or warm-up."""

    def taped(self, model: nn.Module, forward: TappedForward) -> TappedForward | None:
        """Return a faster `forward` for lazy passes whose stores are all this backend's."""


def choose_sampler(backends: Sequence[Backend]) -> Sampler:
    """Return the sampler of the first backend that has one."""
    offers = (backend.sampler() for backend in backends)
    return next(offer for offer in offers if not isinstance(offer, Declined))
