"""The sizes of a model's weights and caches, which are found without loading the model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from launcher.memory.pooling_spec import PoolingSpec, Task
from launcher.memory.vision_spec import VisionSpec

PAGE_TOKENS = 256  # KV is allocated, shared and freed in pages of this many tokens
MAX_DRAFT_TOKENS = 15  # the most that are verified for one sequence in one step
MAX_STEP_DRAFT_TOKENS = 31  # the most over all sequences
HEAD_BACKLOG_TOKENS = 256  # decoded tokens that may wait for a draft head while it does not draft
_KEPT_SLICE_BYTES = 16384  # MLX does not copy a slice out of a buffer that is only this much larger

MTP_PART = "multi-token prediction"  # the name of the `UnloadedPart` for a head in the checkpoint
TOWER_PARTS = ("vision encoder", "projectors")  # the same for a vision tower

CacheKind = Literal["full", "sliding", "recurrent", "conv"]


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def whole_pages(tokens: int) -> int:
    """Round a number of tokens up to a multiple of the page size."""
    return count_pages(tokens) * PAGE_TOKENS


class KVCacheGroup(NamedTuple):
    """The layers that share a block table, because their state is allocated together.

    A block is a page of KV, or a slot: one sequence's state that cannot be divided by token.
    """

    paged: bool = True
    window: int = 0  # the number of tokens that a layer attends to; 0 means all
    keep: int = 0  # how many of those are always the sequence's first (attention sinks)

    def latest(self, limit: int) -> int:
        """Return how many recent tokens a token attends to, itself included, up to `limit`."""
        return min(self.window - self.keep or limit, limit)

    def first_visible(self, position: int) -> int:
        """Return the position at which the sliding window of the token at `position` begins."""
        return max(position - (self.window - self.keep) + 1, 0) if self.window else 0

    def passed_pages(self, position: int) -> range:
        """Return the pages that no token from `position` on attends to, which can be freed."""
        return range(count_pages(self.keep), self.first_visible(position) // PAGE_TOKENS)

    def most_pages(self, tokens: int, chunk: int) -> int:
        """Return the most pages that a sequence holds while `tokens` are prefilled in chunks."""
        if not self.window:
            return count_pages(tokens)
        window_pages = count_pages(self.window - self.keep + chunk - 1) + 1
        return min(count_pages(tokens), count_pages(self.keep) + window_pages)


FULL_ATTENTION = KVCacheGroup()
RECURRENT_STATE = KVCacheGroup(paged=False)


@dataclass(frozen=True)
class KVCacheSpec:
    """The size of one kind of cache, and the number of layers that keep it."""

    kind: CacheKind
    layers: int
    layer_bytes: int  # for each token of KV; for each sequence of recurrent or conv state
    window: int = 0
    keep: int = 0
    bits: int | None = None
    opaque: bool = False  # KV that stays in mlx-lm's own cache object, and so lives in a slot
    has_kernel: bool = False  # the CUDA backend has a kernel for these layers
    cpu_declined: str | None = "its cache is not paged"  # why the CPU backend has none, if so
    update_bytes: int = 0  # what one token adds to a layer's state, if it can be taken back

    @property
    def is_kv(self) -> bool:
        return self.kind in ("full", "sliding")

    @cached_property
    def pool(self) -> KVCacheGroup:
        """The group in whose blocks these layers' state is stored."""
        if self.is_kv and not self.opaque:
            return KVCacheGroup(True, self.window, self.keep)
        return RECURRENT_STATE

    def bytes(self, tokens: int, chunk: int) -> int:
        """Return the peak size of one sequence's state while `tokens` are prefilled in chunks."""
        if not self.is_kv:
            return self.layers * self.layer_bytes
        num_stored = whole_pages(tokens)
        if self.pool.paged:
            num_stored = self.pool.most_pages(tokens, chunk) * PAGE_TOKENS
        elif self.window:
            num_stored = min(num_stored, self.window + (chunk - 1 if tokens > self.window else 0))
        return self.layers * self.layer_bytes * num_stored


def join_groups(caches: Iterable[KVCacheSpec]) -> tuple[KVCacheSpec, ...]:
    """Merge the specs that differ only in their number of layers."""
    layers: Counter[KVCacheSpec] = Counter()
    for cache in caches:
        layers[replace(cache, layers=0)] += cache.layers
    return tuple(replace(cache, layers=count) for cache, count in layers.items())


@dataclass(frozen=True)
class Segment:
    """A run of layers that a pipeline keeps on one node.

    The first segment also has the embedding, and the last has the head.
    """

    layers: range
    weights_bytes: int  # of these layers alone
    adapter_bytes: int  # the adapter's part of `weights_bytes`
    # The size of each weight that it uses outside its layers. A tied embedding is in two segments.
    borrowed_bytes: Mapping[str, int]
    caches: tuple[KVCacheSpec, ...]
    files: frozenset[str]  # the checkpoint files that hold its weights


@dataclass(frozen=True)
class DraftHeadSpec:
    """A head that drafts from a model's hidden states. With a `problem`, it has no sizes."""

    kind: str
    name: str | None = None  # its folder or hub id; None if it lies inside the checkpoint
    problem: str | None = None  # why it cannot draft for this model
    weights_bytes: int = 0
    weights_basis: str = ""
    caches: tuple[KVCacheSpec, ...] = ()  # kept in the model's pages
    hidden_bytes: int = 0  # the hidden states that it takes from the model, for one token
    block_size: int | None = None  # set if it drafts a block of tokens in one pass
    float_experts: bool = False
    revision: str | None = None
    file_stamps: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class UnloadedPart:
    """Weights in a checkpoint that our engine does not load."""

    name: str
    bytes: int
    basis: str


@dataclass(frozen=True)
class SlowPath:
    """Layers that run without batching or without a kernel, and the reason."""

    lacks: Literal[
        "batching", "batched prefill", "batched attention", "CPU kernel", "kernel", "replayed step"
    ]
    reason: str
    num_layers: int = 1
    avoided_by_kernel: bool = False  # it does not apply while fast.paged_attention is on


@dataclass(frozen=True)
class ModelSpec:
    """All that planning knows about one model in one dtype."""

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
    token_bytes: int  # the activations of the widest layer, for one token
    context_bytes: int = 0  # activations for each context token, where a layer expands its KV (MLA)
    dense_layer_bytes: int = 0  # one layer's quantized matrices, dequantized, without experts
    active_bytes: int = 0  # the weights that decoding one token reads; 0 if that is not known
    num_layers: int = 0
    num_expert_layers: int = 0
    load_bytes: int = 0  # scratch space while a tensor is converted
    adapter: str | None = None  # the adapter's folder
    adapter_bytes: int = 0  # the adapter's part of `weights_bytes`
    mlx_only: bool = False  # quantized or laid out in a way that only MLX reads
    unreadable: str | None = None  # the name of a weights file, if mlx-lm can read none of them
    lacks_tokenizer: bool = False
    revision: str | None = None  # the commit, for a model from the hub
    # The state of each file when the model was sized. Only those same files may be loaded.
    file_stamps: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    adapter_stamps: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    quantized: bool = False
    quantization: str | None = None  # the format of most quantized weights, such as "4-bit"
    float_experts: bool = False  # it has experts that are not quantized
    batches: bool = True  # False if its caches allow only one sequence at a time
    slow_paths: tuple[SlowPath, ...] = field(default=(), compare=False, repr=False)
    direct_attention: bool = True  # keys and values go straight from the cache to attention
    unloaded: tuple[UnloadedPart, ...] = ()
    tokenizer_file_bytes: int | None = None  # known once the model is on disk
    tokenizer_defaults: dict[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    unsupported_reason: str | None = None  # why it cannot run, and the fix; sizes are then rough
    available_head: DraftHeadSpec | None = None  # what sizing found; planning decides on its use
    draft_head: DraftHeadSpec | None = None  # the head in use, whose KV is then part of `caches`
    available_vision: VisionSpec | None = None  # what sizing found; planning decides on its use
    vision: VisionSpec | None = None  # the tower in use
    vision_off_reason: str | None = None  # set if the model has a tower that is not in use
    # Set if the model was sized for a pipeline. A node's part has only its own segments.
    segments: tuple[Segment, ...] = ()
    shard: "ModelSpec | None" = None  # one rank's part, if it was sized for a tensor split
    pooling: PoolingSpec | None = None  # set if it embeds or reranks; it then has no caches

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def layers(self) -> range:
        """The layers that this part of a pipeline holds."""
        return range(self.segments[0].layers.start, self.segments[-1].layers.stop)

    @property
    def files(self) -> frozenset[str]:
        """The checkpoint files that this part of a pipeline needs."""
        return frozenset().union(*(segment.files for segment in self.segments))

    def part(self, segments: Sequence[Segment]) -> "ModelSpec":
        """Return the spec of a node that holds `segments`.

        A part without the head computes no logits, so its `vocab_size` is 0.
        """
        borrowed = {
            path: size for segment in segments for path, size in segment.borrowed_bytes.items()
        }
        return replace(
            self,
            weights_bytes=sum(segment.weights_bytes for segment in segments)
            + sum(borrowed.values()),
            adapter_bytes=sum(segment.adapter_bytes for segment in segments),
            caches=join_groups(cache for segment in segments for cache in segment.caches),
            vocab_size=self.vocab_size if segments[-1] is self.segments[-1] else 0,
            unloaded=(),
            segments=tuple(segments),
        )

    def with_head(self) -> "ModelSpec":
        """Return the spec of the model when it drafts with its `available_head`."""
        head = self.available_head
        assert head
        reason = "model.draft takes its place"
        unloaded = [part for part in self.unloaded if part.name != MTP_PART]
        return replace(
            self,
            draft_head=head,
            caches=join_groups((*self.caches, *head.caches)),
            token_bytes=self.token_bytes + head.hidden_bytes,
            unloaded=self.without_head(reason).unloaded if head.name else tuple(unloaded),
        )

    def without_head(self, reason: str) -> "ModelSpec":
        """Return the spec with the reason why a head inside the checkpoint stays unloaded."""
        unloaded = (
            replace(part, basis=f"{part.basis}; {reason}") if part.name == MTP_PART else part
            for part in self.unloaded
        )
        return replace(self, unloaded=tuple(unloaded))

    def with_vision(self, vision: VisionSpec) -> "ModelSpec":
        """Return the spec of the model when it loads this tower."""
        unloaded = tuple(part for part in self.unloaded if part.name not in TOWER_PARTS)
        return replace(self, vision=vision, unloaded=unloaded)

    def without_vision(self, reason: str) -> "ModelSpec":
        return replace(self, vision_off_reason=reason)

    @property
    def is_trimmable(self) -> bool:
        """Whether a cache can be cut back to any earlier token."""
        return self.batches and all(cache.kind == "full" for cache in self.caches)

    @cached_property
    def page_bytes(self) -> dict[KVCacheGroup, int]:
        """The size of one page, over all its layers, in each paged group."""
        sizes: Counter[KVCacheGroup] = Counter()
        for cache in self.caches:
            if cache.pool.paged:
                sizes[cache.pool] += cache.layers * cache.layer_bytes * PAGE_TOKENS
        return dict(sizes)

    @cached_property
    def has_slots(self) -> bool:
        """Whether each sequence needs a slot, for state that cannot be paged."""
        return not self.batches or any(cache.pool == RECURRENT_STATE for cache in self.caches)

    @cached_property
    def rolls_back(self) -> bool:
        """Whether the stores can drop rejected draft tokens without a second pass of the model."""
        return self.batches and all(cache.pool.paged or cache.update_bytes for cache in self.caches)

    @cached_property
    def slack_bytes(self) -> int:
        """The memory that a slot may take beyond its nominal size.

        mlx-lm's KV caches allocate a page ahead, and a slice of recurrent state may keep a slightly
        larger buffer alive.
        """
        token_bytes = sum(cache.layers * cache.layer_bytes for cache in self.caches if cache.opaque)
        num_state_layers = sum(cache.layers for cache in self.caches if not cache.is_kv)
        return token_bytes * PAGE_TOKENS + _KEPT_SLICE_BYTES * num_state_layers

    def slot_bytes(self, tokens: int, chunk: int) -> int:
        """Return the peak size of one sequence's unpaged state.

        Recurrent state has a fixed size, but a cache that cannot be paged grows with the tokens.
        """
        return sum(
            cache.bytes(tokens, chunk) for cache in self.caches if cache.pool == RECURRENT_STATE
        )

    def cache_bytes(self, tokens: int, chunk: int) -> int:
        """Return the peak size of all of one sequence's state."""
        return sum(cache.bytes(tokens, chunk) for cache in self.caches)

    @cached_property
    def snapshot_bytes(self) -> int:
        """The memory that keeps the state at a prompt's end while a short completion decodes.

        Sliding windows and recurrent state move on, so the prompt cache needs this snapshot to
        resume from there.
        """
        if not self.batches:
            return 0
        windows_bytes = sum(2 * size for pool, size in self.page_bytes.items() if pool.window)
        return windows_bytes + self.slot_bytes(0, 0) + self.slack_bytes
