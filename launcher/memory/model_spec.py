"""What sizing learns about a model without loading it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

PAGE_TOKENS = 256  # KV is allocated, shared and freed in pages of this many tokens
MAX_GUESSES = 15  # that speculation has checked for one sequence in one step
_KEPT_SLICE_BYTES = 16384  # MLX does not copy a slice out of a buffer that is only this much larger

CacheKind = Literal["full", "sliding", "recurrent", "conv"]


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def whole_pages(tokens: int) -> int:
    return count_pages(tokens) * PAGE_TOKENS


class KVCacheGroup(NamedTuple):
    """The layers whose state is allocated together, in blocks.

    A block is a page of KV, or a slot: one sequence's state that cannot be divided by token.
    """

    paged: bool = True
    window: int = 0  # the tokens that a layer attends to; 0 is all
    keep: int = 0  # of those, the ones at the start of the sequence

    def latest(self, most: int) -> int:
        """How many tokens up to itself a token attends to, if no more than `most`."""
        return min(self.window - self.keep or most, most)

    def first_visible(self, position: int) -> int:
        """Where the window of the token at `position` begins."""
        return max(position - (self.window - self.keep) + 1, 0) if self.window else 0

    def passed_pages(self, position: int) -> range:
        """The pages that no token from `position` on attends to."""
        return range(count_pages(self.keep), self.first_visible(position) // PAGE_TOKENS)

    def most_pages(self, tokens: int, chunk: int) -> int:
        """What a sequence holds at its peak, while `tokens` arrive in chunks."""
        if not self.window:
            return count_pages(tokens)
        straddled = count_pages(self.window - self.keep + chunk - 1) + 1
        return min(count_pages(tokens), count_pages(self.keep) + straddled)


FULL_ATTENTION, RECURRENT_STATE = KVCacheGroup(), KVCacheGroup(paged=False)


@dataclass(frozen=True)
class KVCacheSpec:
    """The layers that keep one kind of state."""

    kind: CacheKind
    layers: int
    layer_bytes: int  # for each token of KV; for each sequence of recurrent or conv state
    window: int = 0
    keep: int = 0
    bits: int | None = None
    opaque: bool = False  # KV that stays in mlx-lm's own cache object, and so lives in a slot
    has_kernel: bool = False  # the CUDA backend would take these layers

    @property
    def is_kv(self) -> bool:
        return self.kind in ("full", "sliding")

    @cached_property
    def pool(self) -> KVCacheGroup:
        return (
            KVCacheGroup(True, self.window, self.keep)
            if self.is_kv and not self.opaque
            else RECURRENT_STATE
        )

    def bytes(self, tokens: int, chunk: int) -> int:
        """One sequence's state, at its peak while `tokens` arrive in chunks."""
        if not self.is_kv:
            return self.layers * self.layer_bytes
        held = whole_pages(tokens)
        if self.pool.paged:
            held = self.pool.most_pages(tokens, chunk) * PAGE_TOKENS
        elif self.window:
            held = min(held, self.window + (chunk - 1 if tokens > self.window else 0))
        return self.layers * self.layer_bytes * held


def join_groups(groups: Iterable[KVCacheSpec]) -> tuple[KVCacheSpec, ...]:
    layers: Counter[KVCacheSpec] = Counter()
    for group in groups:
        layers[replace(group, layers=0)] += group.layers
    return tuple(replace(group, layers=count) for group, count in layers.items())


@dataclass(frozen=True)
class Segment:
    """Layers that a pipeline keeps on one node. The first has the embedding, the last the head."""

    layers: range
    weights_bytes: int  # of its layers
    adapter_bytes: int  # their part of that
    borrowed_bytes: Mapping[str, int]  # of each other weight that it uses; a tied one is in two
    caches: tuple[KVCacheSpec, ...]
    files: frozenset[str]  # those of the checkpoint that it reads


@dataclass(frozen=True)
class UnloadedPart:
    """Weights in a checkpoint that our engine does not load."""

    name: str
    bytes: int
    basis: str


@dataclass(frozen=True)
class SlowPath:
    """Layers that run without batching or without a kernel, and the reason."""

    lacks: Literal["batching", "batched prefill", "batched attention", "kernel"]
    reason: str
    num_layers: int = 1
    avoided_by_kernel: bool = False  # it does not apply while fast.paged_attention is on


@dataclass(frozen=True)
class ModelSpec:
    name: str
    model_type: str
    dtype: str
    weights_bytes: int
    weights_basis: str
    caches: tuple[KVCacheSpec, ...]
    context_limit: int
    vocab_size: int
    heads: int
    head_size: int
    token_bytes: int  # what the widest layer's parts put out for one token
    context_bytes: int = 0  # and for each earlier token, where a layer expands its cache (MLA)
    dense_layer_bytes: int = 0  # one layer's quantized matrices, expanded; experts left out
    load_bytes: int = 0  # scratch space while a tensor is converted
    adapter: str | None = None  # its folder
    adapter_bytes: int = 0  # its part of `weights_bytes`
    mlx_only: bool = False  # quantized or laid out as only MLX reads it
    unreadable: str | None = None  # a file of its weights, if mlx-lm reads none of them
    lacks_tokenizer: bool = False
    revision: str | None = None  # the commit, of a model from the hub
    # The state of each file when the model was sized. Only those same files may be loaded.
    file_stamps: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    adapter_stamps: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    quantized: bool = False
    quantization: str | None = None  # the format of most quantized weights, such as "4-bit"
    float_experts: bool = False
    batches: bool = True
    slow_paths: tuple[SlowPath, ...] = field(default=(), compare=False, repr=False)
    direct_attention: bool = True  # keys and values go straight from the cache to attention
    unloaded: tuple[UnloadedPart, ...] = ()
    tokenizer_file_bytes: int | None = None  # known once the model is on disk
    tokenizer_defaults: dict[str, Any] = field(default_factory=dict)
    unsupported_reason: str | None = (
        None  # why mlx-lm cannot build it; the figures are then a guess
    )
    segments: tuple[Segment, ...] = ()  # if it was sized for a pipeline; of a node's part, its own
    shard: "ModelSpec | None" = None  # one rank's part, if it was sized for a tensor split

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def layers(self) -> range:
        """Of a node's part of a pipeline, as are `files`."""
        return range(self.segments[0].layers.start, self.segments[-1].layers.stop)

    @property
    def files(self) -> frozenset[str]:
        return frozenset().union(*(segment.files for segment in self.segments))

    def part(self, segments: Sequence[Segment]) -> "ModelSpec":
        """A node's part of a pipeline. Without the head it makes no logits."""
        borrowed = {path: size for each in segments for path, size in each.borrowed_bytes.items()}
        return replace(
            self,
            weights_bytes=sum(each.weights_bytes for each in segments) + sum(borrowed.values()),
            adapter_bytes=sum(each.adapter_bytes for each in segments),
            caches=join_groups(group for each in segments for group in each.caches),
            vocab_size=self.vocab_size if segments[-1] is self.segments[-1] else 0,
            unloaded=(),
            segments=tuple(segments),
        )

    @property
    def is_trimmable(self) -> bool:
        """Whether a cache can be cut back to any earlier token."""
        return self.batches and all(group.kind == "full" for group in self.caches)

    @cached_property
    def page_bytes(self) -> dict[KVCacheGroup, int]:
        sizes: Counter[KVCacheGroup] = Counter()
        for group in self.caches:
            if group.pool.paged:
                sizes[group.pool] += group.layers * group.layer_bytes * PAGE_TOKENS
        return dict(sizes)

    @cached_property
    def has_slots(self) -> bool:
        return not self.batches or any(group.pool == RECURRENT_STATE for group in self.caches)

    @cached_property
    def slack_bytes(self) -> int:
        """What a slot may take past its size: mlx-lm's own KV caches grow a page ahead."""
        ahead = sum(g.layers * g.layer_bytes for g in self.caches if g.opaque) * PAGE_TOKENS
        return ahead + _KEPT_SLICE_BYTES * sum(g.layers for g in self.caches if not g.is_kv)

    def slot_bytes(self, tokens: int, chunk: int) -> int:
        return sum(
            group.bytes(tokens, chunk) for group in self.caches if group.pool == RECURRENT_STATE
        )

    def cache_bytes(self, tokens: int, chunk: int) -> int:
        return sum(group.bytes(tokens, chunk) for group in self.caches)

    @cached_property
    def snapshot_bytes(self) -> int:
        """What it takes to remember the end of a prompt while a short answer is written."""
        windows = sum(2 * size for pool, size in self.page_bytes.items() if pool.window)
        return windows + self.slot_bytes(0, 0) + self.slack_bytes if self.batches else 0
