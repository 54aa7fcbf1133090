"""The memory that requests take. Planning, the probe and admission all use these formulas."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from launcher.hardware.machine import Platform
from launcher.memory.model_spec import (
    PAGE_TOKENS,
    RECURRENT_STATE,
    KVCacheGroup,
    KVCacheSpec,
    ModelSpec,
)
from launcher.memory.padding import PaddedPool
from launcher.settings.schema import FastPathSettings
from launcher.settings.sizes import KIB, MIB

MIN_CHUNK = 16  # a prefill chunk shrinks no further than this

_LAYERS_IN_FLIGHT = 2  # the runner waits for one layer while it submits the next
TOKEN_ID_BYTES = 4
CHAT_SHARE = 0.9  # of the context, up to which a chat keeps its state between turns
_SPLIT_BYTES = 40 * MIB  # the partial sums of attention kernels that split their keys
_ROW_BYTES = 64 * KIB  # the small arrays around a row, each rounded up by the allocator
_GREEDY_LOGIT_COPIES, _SAMPLED_LOGIT_COPIES, _SCORED_LOGIT_COPIES = 2, 14, 8


@dataclass(frozen=True)
class Costs:
    model_spec: ModelSpec
    fixed_bytes: int  # of any prefill step
    token_bytes: int  # for each token in a step
    score_bytes: int  # for each query and key, where attention builds its score matrix
    context_bytes: int  # for each token that a row already holds
    row_context_bytes: int = 0  # the same in a decode step, where every row pays it
    row_state_bytes: int = 0  # copies of a decoding row's recurrent state
    padded: Mapping[KVCacheGroup, PaddedPool] = field(default_factory=dict)  # of portable stores

    def at_least(self, other: "Costs") -> "Costs":
        terms = ("fixed_bytes", "token_bytes", "score_bytes", "context_bytes")
        return replace(self, **{t: max(getattr(self, t), getattr(other, t)) for t in terms})

    def prefill_bytes(self, chunks: Iterable[tuple[int, int]]) -> int:
        """Working memory of one step over `(new tokens, context)` chunks."""
        return self.fixed_bytes + sum(
            tokens * self.token_bytes + context * (tokens * self.score_bytes + self.context_bytes)
            for tokens, context in chunks
        )

    def decode_bytes(self, rows: Sequence[tuple[int, bool]]) -> int:
        """Working memory of one step over `(context, is plain greedy)` rows.

        Full caches grow one at a time, so only the longest row pays for a copy.
        """
        longest = max((context for context, _ in rows), default=0)
        return longest * self.context_bytes + sum(self._decoding_row_bytes(*row) for row in rows)

    def scoring_bytes(self, tokens: int) -> int:
        """Working memory for the log-probabilities of a chunk, once its layers have run."""
        return tokens * (self.token_bytes + 4 * self.model_spec.vocab_size * _SCORED_LOGIT_COPIES)

    def working_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        prefill = self.prefill_bytes([(min(chunk, context), context)])
        others = (requests - 1) * self._decoding_row_bytes(context, False)
        return max(prefill, self.decode_bytes([(context, False)]) + others)

    def request_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        """All that `requests` of this length need at once."""
        caches = requests * self.model_spec.cache_bytes(context, chunk)
        return caches + self.working_bytes(context, chunk, requests)

    def chat_bytes(self, context: int, chunk: int) -> int:
        """All that one request needs, or a chat that nearly fills the context and its snapshot."""
        chat = self.request_bytes(int(CHAT_SHARE * context), chunk) + self.model_spec.snapshot_bytes
        return max(self.request_bytes(context, chunk), chat)

    def _decoding_row_bytes(self, context: int, greedy: bool) -> int:
        logits = (
            4
            * self.model_spec.vocab_size
            * (_GREEDY_LOGIT_COPIES if greedy else _SAMPLED_LOGIT_COPIES)
        )
        windows = [
            g.layer_bytes * min(context, g.window) for g in self.model_spec.caches if g.opaque
        ]
        copies = self.row_state_bytes + _LAYERS_IN_FLIGHT * max(windows, default=0)
        copies += self.model_spec.slack_bytes
        history = context * max(self.score_bytes, self.row_context_bytes)
        return self.token_bytes + history + copies + logits + _ROW_BYTES


def estimate_costs(shape: ModelSpec, backend: Platform, fast: FastPathSettings) -> Costs:
    kv = [group for group in shape.caches if group.is_kv]
    copied = [g for g in shape.caches if not (fast.paged_attention and g.has_kernel)]
    portable, states = [g for g in copied if g.is_kv], [g for g in copied if not g.is_kv]
    fused = (
        shape.direct_attention
        and shape.head_size in backend.fused_head_sizes
        and shape.dtype != "float32"
        and not any(group.bits for group in kv)
    )
    # Unfused: raw, masked and normalised scores; MLA adds its positional scores and their mask.
    scores = (3 if shape.direct_attention else 5) * shape.heads * shape.item_bytes
    mask_bytes = 4
    state = max((group.layer_bytes for group in states), default=0)
    expanded = shape.dense_layer_bytes if fast.linear_kernels else 0
    layer_copy = max((group.layer_bytes for group in portable), default=0)
    # Over pages that lie apart, attention is never fused, and a latent layer is given a copy.
    apart = scores if shape.direct_attention else scores + _LAYERS_IN_FLIGHT * layer_copy
    splits = _SPLIT_BYTES if len(portable) < len(kv) else 0
    return Costs(
        shape,
        fixed_bytes=4 * MIB
        + splits
        + shape.slack_bytes
        + _LAYERS_IN_FLIGHT * (expanded + 4 * state),
        token_bytes=(_LAYERS_IN_FLIGHT + 1) * shape.token_bytes,
        score_bytes=(0 if fused else scores) + mask_bytes if portable else 0,
        context_bytes=_LAYERS_IN_FLIGHT * (layer_copy + shape.context_bytes),
        row_context_bytes=TOKEN_ID_BYTES + (apart if portable else 0),
        row_state_bytes=2 * sum(group.bytes(0, 0) for group in states),  # the old and the new
        padded=_padded_pools(portable, states, apart) if shape.batches else {},
    )


def _padded_pools(
    groups: list[KVCacheSpec], states: list[KVCacheSpec], work_bytes: int
) -> dict[KVCacheGroup, PaddedPool]:
    state_bytes = sum(group.bytes(0, 0) for group in states)
    pools = (
        {RECURRENT_STATE: PaddedPool(3 * state_bytes)} if states else {}
    )  # as a row's, with its copies
    for pool in dict.fromkeys(group.pool for group in groups if group.pool.paged):
        own = [group for group in groups if group.pool == pool]
        token_bytes = work_bytes + sum(group.layers * group.layer_bytes for group in own)
        pools[pool] = PaddedPool(PAGE_TOKENS * token_bytes, min(group.layers for group in own))
    return pools
