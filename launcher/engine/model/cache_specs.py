"""What a model's layers keep between passes: all that a backend needs to choose a store."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from launcher.memory.model_spec import RECURRENT_STATE, KVCacheGroup

LayerKind = Literal[
    "attention",  # keys and values that go straight to attention, over a window or all tokens
    "latent",  # keys and values that the layer works on itself, as MLA does
    "recurrent",  # arrays of a fixed size
    "opaque",  # a cache object that works only as mlx-lm made it, for one sequence at a time
]


class Heads(NamedTuple):
    """One token's keys, or its values."""

    number: int
    size: int
    dtype: mx.Dtype


class Quantization(NamedTuple):
    group_size: int
    bits: int


class Recurrence(NamedTuple):
    """A convolution of each channel over time, then perhaps a float32 matrix for each head."""

    taps: int
    channels: int
    dtype: mx.Dtype
    matrices: tuple[int, int, int] = 0, 0, 0  # their number, rows and columns

    @property
    def matrix_bytes(self) -> int:
        return 4 * math.prod(self.matrices)

    @property
    def bytes(self) -> int:
        return self.matrix_bytes + (self.taps - 1) * self.channels * self.dtype.size


@dataclass(frozen=True)
class LayerCacheSpec:
    """One of the model's caches. Equal layers share a store."""

    kind: LayerKind
    pool: KVCacheGroup = RECURRENT_STATE
    keys: Heads = field(default=Heads(0, 0, mx.float32))
    values: Heads = field(default=Heads(0, 0, mx.float32))
    quantization: Quantization | None = None
    soft_cap: float | None = None  # on the scores of a latent layer that also works on a view
    has_sinks: bool = False
    mask_window: int | None = None  # where the model asks for another window than its cache's
    takes_batches: bool = False  # its modules can be run on some of a decode step's rows
    recurrence: Recurrence | None = None  # where a recurrent layer also works on a `RecurrentView`
    blank: Any = field(default=None, compare=False)  # the cache as the model makes it

    @property
    def parts(self) -> list[Heads]:
        """The arrays that hold a token: keys and values, or each one's codes, scales and biases."""
        if not self.quantization:
            return [self.keys, self.values]
        group_size, bits = self.quantization
        return [
            part
            for number, size, dtype in (self.keys, self.values)
            for part in [Heads(number, size * bits // 32, mx.uint32)]
            + [Heads(number, size // group_size, dtype)] * 2
        ]

    @property
    def token_bytes(self) -> int:
        return sum(part.number * part.size * part.dtype.size for part in self.parts)


@dataclass(frozen=True)
class CacheLayout:
    caches: list[Any]  # blank, and nested as the model takes them
    layers: list[LayerCacheSpec]  # one for each of those
    batches: bool  # several sequences can decode in one pass
    packs: bool  # and several can take many tokens in one
