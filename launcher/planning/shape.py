"""What sizing learns about a model without loading it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

PAGE_TOKENS = 256  # every KV cache grows in steps of this many tokens

CacheKind = Literal["full", "sliding", "recurrent", "conv"]


def whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS


@dataclass(frozen=True)
class CacheGroup:
    """The layers that keep one kind of state."""

    kind: CacheKind
    layers: int
    layer_bytes: int  # for each token of KV; for each sequence of recurrent or conv state
    window: int = 0
    bits: int | None = None

    @property
    def is_kv(self) -> bool:
        return self.kind in ("full", "sliding")

    def bytes(self, tokens: int, chunk: int) -> int:
        """One sequence's state, at its peak while `tokens` arrive in chunks."""
        if not self.is_kv:
            return self.layers * self.layer_bytes
        held = whole_pages(tokens)
        if self.kind == "sliding":
            held = min(held, self.window + (chunk - 1 if tokens > self.window else 0))
        return self.layers * self.layer_bytes * held


@dataclass(frozen=True)
class Part:
    """Weights in a checkpoint that our engine does not load."""

    name: str
    bytes: int
    basis: str


@dataclass(frozen=True)
class ModelShape:
    name: str
    model_type: str
    dtype: str
    weights_bytes: int
    weights_basis: str
    caches: tuple[CacheGroup, ...]
    context_limit: int
    vocab_size: int
    heads: int
    head_size: int
    token_bytes: int  # what the widest layer's parts put out for one token
    context_bytes: int = 0  # and for each earlier token, where a layer expands its cache (MLA)
    dense_layer_bytes: int = 0  # one layer's quantized matrices, expanded; experts left out
    load_bytes: int = 0  # scratch space while a tensor is converted
    quantized: bool = False
    float_experts: bool = False
    batches: bool = True
    direct_attention: bool = True  # keys and values go straight from the cache to attention
    pageable: bool = False
    plain_blocks: bool = False  # pre-norm attention and an MLP, in a model that packs its rows
    unloaded: tuple[Part, ...] = ()
    tokenizer_file_bytes: int | None = None  # known once the model is on disk
    tokenizer_defaults: dict[str, Any] = field(default_factory=dict)
    rough: str | None = None  # why mlx-lm cannot build it; the figures are then a guess

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def rewinds(self) -> bool:
        """Whether a cache can be cut back to any earlier token."""
        return self.batches and all(group.kind == "full" for group in self.caches)

    @cached_property
    def slack_bytes(self) -> int:
        """Only a model that cannot batch grows its own caches, up to a page past `cache_bytes`."""
        token_bytes = sum(g.layers * g.layer_bytes for g in self.caches if g.is_kv)
        return 0 if self.batches else token_bytes * PAGE_TOKENS

    def cache_bytes(self, tokens: int, chunk: int) -> int:
        return sum(group.bytes(tokens, chunk) for group in self.caches)
