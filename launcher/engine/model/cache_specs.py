"""Descriptions of what a model's layers cache: all that a backend needs to choose a store."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from launcher.memory.model_spec import RECURRENT_STATE, KVCacheGroup

LayerKind = Literal[
    "attention",  # keys and values that go straight to attention, over a window or all tokens
    "latent",  # custom attention: the layer's own code works on its keys and values, as MLA does
    "recurrent",  # arrays of a fixed size
    "opaque",  # a cache object that works only as mlx-lm made it, for one sequence at a time
]
ViewKind = Literal["attention", "mla"]  # an `AttentionView` or a `LatentView`


class Heads(NamedTuple):
    """The shape and dtype of one token's keys, or of its values."""

    number: int
    size: int
    dtype: mx.Dtype


class Quantization(NamedTuple):
    """The format of a quantized KV cache."""

    group_size: int
    bits: int


class Recurrence(NamedTuple):
    """A recurrent layer's state: a convolution's history, and perhaps a float32 matrix per head."""

    taps: int  # the kernel size of the depthwise convolution
    channels: int
    dtype: mx.Dtype
    matrices: tuple[int, int, int] = 0, 0, 0  # heads, rows and columns
    key_heads: int = 0  # several heads may share one key

    @property
    def matrix_bytes(self) -> int:
        return 4 * math.prod(self.matrices)

    @property
    def bytes(self) -> int:
        return self.matrix_bytes + (self.taps - 1) * self.channels * self.dtype.size

    @property
    def scan_update_bytes(self) -> int:
        """The size of one token's update of the matrices: its rows' changes, decays and keys."""
        heads, rows, columns = self.matrices
        decay_bytes = 16 * -(-heads // 4)  # padded, so that the keys are aligned
        return 4 * heads * rows + decay_bytes + self.key_heads * columns * self.dtype.size

    @property
    def update_bytes(self) -> int:
        """The size of all that one token adds to the state, with the convolution's input."""
        return self.scan_update_bytes + self.channels * self.dtype.size


@dataclass(frozen=True)
class LayerCacheSpec:
    """Describes one of the model's caches. Caches with equal specs share a store.

    Its `repr` is part of the disk cache's identity, so renaming a field discards saved prompts.
    """

    kind: LayerKind
    pool: KVCacheGroup = RECURRENT_STATE
    keys: Heads = field(default=Heads(0, 0, mx.float32))
    values: Heads = field(default=Heads(0, 0, mx.float32))
    quantization: Quantization | None = None
    view: ViewKind | None = None  # set if a patch lets a latent layer hand its attention to a store
    soft_cap: float | None = None  # of the scores, where the view is "attention"
    has_sinks: bool = False
    mask_window: int | None = None  # set if the model's mask has another window than its cache
    takes_batches: bool = False  # its modules can run on any subset of a decode batch
    recurrence: Recurrence | None = None  # set if a recurrent layer takes a `RecurrentView`
    # The module that uses it can run on its own, between two pieces of a replayed graph.
    can_defer: bool = field(default=False, compare=False, repr=False)
    blank: Any = field(default=None, compare=False)  # the empty cache, as the model makes it
    # Why the dry run left this layer on a slower path, if it did.
    fallback_reason: str | None = field(default=None, compare=False, repr=False)

    @property
    def parts(self) -> list[Heads]:
        """The arrays that hold a token: keys and values, or their codes, scales and biases."""
        if not self.quantization:
            return [self.keys, self.values]
        group_size, bits = self.quantization
        parts = []
        for num_heads, head_size, dtype in (self.keys, self.values):
            codes = Heads(num_heads, head_size * bits // 32, mx.uint32)
            per_group = Heads(num_heads, head_size // group_size, dtype)
            parts += [codes, per_group, per_group]
        return parts

    @property
    def token_bytes(self) -> int:
        return sum(part.number * part.size * part.dtype.size for part in self.parts)


@dataclass(frozen=True)
class CacheLayout:
    """All of a model's caches, and how far the model can be batched."""

    caches: list[Any]  # empty, and nested as the model takes them
    layers: list[LayerCacheSpec]  # one for each cache, in flattened order
    batches: bool  # several sequences can decode in one pass
    packs: bool  # several sequences can also prefill in one pass
    fallback_reason: str | None = None  # why `batches` or `packs` is False
