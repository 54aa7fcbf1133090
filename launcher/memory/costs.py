"""The memory that requests take. Planning, profiling and admission all use these formulas."""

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

LAYERS_IN_FLIGHT = 2  # the runner waits for one layer while it submits the next
RESERVED_SCORE_COPIES = 3  # unfused attention holds the raw, masked and normalised scores
TOKEN_ID_BYTES = 4
MAX_CPU_HEAD_SIZE = 256  # of the CPU kernels' attention over whole texts, in dense_attention.h
CHAT_SHARE = 0.9  # of the context, up to which a chat's snapshot must also fit
_SPLIT_BYTES = 40 * MIB  # the partial sums of attention kernels that split their keys
_SEQ_BYTES = 64 * KIB  # a sequence's small arrays, each rounded up by the allocator
# Stock attention is fused only over one array. Unfused, it takes about ten more launches in each
# layer, but reads a shared prefix once. This much KV in a layer takes about as long to read again
# for eight sequences, at 400 GB/s and 5 us a launch. It is an estimate.
_COPIED_PREFIX_BYTES = 5 * MIB // 2
# To roll back, stock operations keep a draft token's inputs to the recurrence, and the arrays that
# those are slices of. That is at most this many times `KVCacheSpec.update_bytes`.
_SAVED_UPDATES = 4
# To make a mask additive, MLX chooses between two full arrays. A third is the last layer's result.
_EXPANDED_MASK_COPIES = 3
_SPLIT_PRODUCT_ROWS = 48  # the largest product of a split matmul: 3 rows, in 4 by 4 parts

# The float32 copies of one token's logits that exist at once.
_GREEDY_LOGIT_COPIES = 2
_SAMPLED_LOGIT_COPIES = 13  # on MLX's own operations, with every option at once
_FUSED_LOGIT_COPIES = 4  # with the sampling kernels: the model's, the processed ones, and biases
_SCORED_LOGIT_COPIES = 8  # for prompt logprobs
_PENALTY_BYTES = 48  # for each distinct token: its count, on its way from the host to the device


@dataclass(frozen=True)
class Costs:
    """The coefficients from which a step's working memory (its activations) is computed."""

    model_spec: ModelSpec
    fixed_bytes: int  # for every prefill step, whatever its size
    token_bytes: int  # for each token in a step
    score_bytes: int  # for each query and key, where attention builds its score matrix
    context_bytes: int  # for each token of a sequence's context
    masked_windows: tuple[int, ...] = ()  # the sliding windows whose masks MLX expands
    split_product_bytes: int = 0  # for every decode step, where stock matmuls are split
    row_context_bytes: int = 0  # for each context token of every sequence in a decode step
    row_state_bytes: int = 0  # the copies of a decoding sequence's recurrent state
    draft_state_bytes: int = 0  # what a draft token takes in place of those copies
    row_tape_bytes: int = 0  # a step that the CPU replays holds every layer's activations
    sampled_logit_copies: int = _SAMPLED_LOGIT_COPIES
    # A sequence gets its own copy of a shared prefix up to this long, to keep its attention fused.
    copied_prefix_tokens: int = 0
    # The KV cache groups that the portable backend pads.
    padded: Mapping[KVCacheGroup, PaddedPool] = field(default_factory=dict)
    has_fused_tower: bool = False  # the vision tower's attention builds no score matrix

    @property
    def text_only(self) -> "Costs":
        """The costs of requests that have no pictures."""
        if not self.model_spec.vision:
            return self
        return replace(self, model_spec=replace(self.model_spec, vision=None))

    def at_least(self, floor: "Costs") -> "Costs":
        """Return these costs with each prefill coefficient raised to at least `floor`'s."""
        terms = ("fixed_bytes", "token_bytes", "score_bytes", "context_bytes")
        maxima = {term: max(getattr(self, term), getattr(floor, term)) for term in terms}
        return replace(self, **maxima)

    def prefill_bytes(self, chunks: Iterable[tuple[int, int]]) -> int:
        """Return the working memory of one prefill step over `(new tokens, context)` chunks."""
        return self.fixed_bytes + sum(
            tokens * self.token_bytes
            + context * self.context_bytes
            + self.attention_bytes(tokens, context)
            for tokens, context in chunks
        )

    def attention_bytes(self, tokens: int, context: int) -> int:
        """Return the memory of a chunk's attention scores and masks."""
        return tokens * context * self.score_bytes + self.expanded_mask_bytes(tokens, context)

    def expanded_mask_bytes(self, tokens: int, context: int) -> int:
        """Return the memory of a chunk's expanded masks. A context within its window needs none."""
        window = max((window for window in self.masked_windows if window < context), default=0)
        num_keys = min(window + tokens, context) if window else 0
        entry_bytes = self.model_spec.heads * self.model_spec.item_bytes
        return _EXPANDED_MASK_COPIES * tokens * num_keys * entry_bytes

    def decode_bytes(self, seqs: Sequence[tuple[int, bool]], num_draft_tokens: int = 0) -> int:
        """Return the working memory of one decode step over `(context, is plain greedy)` pairs.

        A draft token has a pair too. Full-attention caches grow one at a time, so only the longest
        sequence is charged for a copy.
        """
        max_context = max((context for context, _ in seqs), default=0)
        seqs_bytes = sum(self._decoding_seq_bytes(*seq) for seq in seqs)
        seqs_bytes += num_draft_tokens * (self.draft_state_bytes - self.row_state_bytes)
        return self.split_product_bytes + max_context * self.context_bytes + seqs_bytes

    def scoring_bytes(self, num_tokens: int) -> int:
        """Return the working memory for a chunk's prompt logprobs, after its layers have run."""
        logits_bytes = 4 * self.model_spec.vocab_size * _SCORED_LOGIT_COPIES
        return num_tokens * (self.token_bytes + logits_bytes)

    def encoding_bytes(self, num_tokens: int) -> int:
        """Return the working memory to encode the largest picture of up to `num_tokens` tokens."""
        vision = self.model_spec.vision
        if not (vision and num_tokens):
            return 0
        return vision.activation_bytes(min(num_tokens, vision.max_tokens), self.has_fused_tower)

    def working_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        """Return the most of one request's picture, its last prefill step, and a decode of all."""
        prefill_bytes = self.prefill_bytes([(min(chunk, context), context)])
        others_bytes = (requests - 1) * self._decoding_seq_bytes(context, False)
        decode_bytes = self.decode_bytes([(context, False)]) + others_bytes
        return max(self.encoding_bytes(context), prefill_bytes, decode_bytes)

    def request_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        """Return the caches and working memory that `requests` requests need at once."""
        caches_bytes = requests * self.model_spec.cache_bytes(context, chunk)
        return caches_bytes + self.working_bytes(context, chunk, requests)

    def chat_bytes(self, context: int, chunk: int) -> int:
        """Return the larger of one full-length request, and a long chat with its snapshot."""
        chat_context = int(CHAT_SHARE * context)
        chat_bytes = self.request_bytes(chat_context, chunk) + self.model_spec.snapshot_bytes
        return max(self.request_bytes(context, chunk), chat_bytes)

    def _sampling_bytes(self, context: int, greedy: bool) -> int:
        """Return the memory for one row of logits, and for sampling a token from it."""
        vocab_size = self.model_spec.vocab_size
        if greedy:
            return 4 * vocab_size * _GREEDY_LOGIT_COPIES
        counts_bytes = _PENALTY_BYTES * min(context, vocab_size)
        return 4 * vocab_size * self.sampled_logit_copies + counts_bytes

    def _decoding_seq_bytes(self, context: int, greedy: bool) -> int:
        logits_bytes = self._sampling_bytes(context, greedy)
        windows = [
            cache.layer_bytes * min(context, cache.window)
            for cache in self.model_spec.caches
            if cache.opaque
        ]
        copies_bytes = self.row_state_bytes + LAYERS_IN_FLIGHT * max(windows, default=0)
        copies_bytes += self.model_spec.slack_bytes + self.row_tape_bytes
        history_bytes = context * max(self.score_bytes, self.row_context_bytes)
        return self.token_bytes + history_bytes + copies_bytes + logits_bytes + _SEQ_BYTES


def estimate_costs(model_spec: ModelSpec, backend: Platform, fast: FastPathSettings) -> Costs:
    """Estimate a model's costs from its spec, before anything is loaded or measured."""
    kv_caches = [cache for cache in model_spec.caches if cache.is_kv]
    # A layer without a kernel runs on MLX's own operations, which copy its state.
    copied = [
        cache for cache in model_spec.caches if not (fast.paged_attention and cache.has_kernel)
    ]
    # The CPU kernels copy no recurrent state either, but that charge covers what they save to
    # roll it back.
    portable_kv = [
        cache for cache in copied if cache.is_kv and (cache.cpu_declined or not fast.cpu_kernels)
    ]
    states = [cache for cache in copied if not cache.is_kv]
    may_fuse = (
        model_spec.direct_attention
        and model_spec.dtype != "float32"
        and not any(cache.bits for cache in kv_caches)
    )
    is_fused = may_fuse and model_spec.head_size in backend.fused_head_sizes
    # MLA adds its positional scores and their mask.
    num_score_copies = RESERVED_SCORE_COPIES + (0 if model_spec.direct_attention else 2)
    score_bytes = num_score_copies * model_spec.heads * model_spec.item_bytes
    mask_bytes = 4
    state_bytes = max((cache.layer_bytes for cache in states), default=0)
    dequantized_bytes = model_spec.dense_layer_bytes if fast.linear_kernels else 0
    layer_copy_bytes = max((cache.layer_bytes for cache in portable_kv), default=0)
    # Attention over non-contiguous pages is never fused, and a custom attention layer such as MLA
    # also gets a copy of its KV.
    scattered_bytes = score_bytes
    if not model_spec.direct_attention:
        scattered_bytes += LAYERS_IN_FLIGHT * layer_copy_bytes
    split_bytes = _SPLIT_BYTES if fast.paged_attention and len(portable_kv) < len(kv_caches) else 0
    in_flight_bytes = LAYERS_IN_FLIGHT * (dequantized_bytes + 4 * state_bytes)
    prefill_score_bytes = mask_bytes if is_fused else score_bytes + mask_bytes
    windows = tuple(cache.window for cache in portable_kv if cache.window)
    splits_matmuls = backend.splits_stock_matmuls and not fast.linear_kernels
    widest_row_bytes = max(model_spec.vocab_size * model_spec.item_bytes, model_spec.token_bytes)
    row_state_bytes = 2 * sum(cache.bytes(0, 0) for cache in states)  # old and new
    # A draft token's update may be a whole new state, which needs no more than a sequence's does.
    saved_bytes = min(
        _SAVED_UPDATES * sum(cache.layers * cache.update_bytes for cache in states), row_state_bytes
    )
    # MLA's kernel does not expand the context. Its queries and outputs are as wide as the latent.
    absorbs = bool(model_spec.context_bytes) and not portable_kv
    expanded_bytes = 0 if absorbs else model_spec.context_bytes
    absorbed_bytes = 2 * model_spec.heads * model_spec.head_size * model_spec.item_bytes * absorbs
    # A layer's kernels also have scratch memory, which is less than its activations.
    tape_bytes = 2 * model_spec.num_layers * (model_spec.token_bytes + absorbed_bytes)
    fuses_sampling = fast.fused_sampling or fast.cpu_kernels
    decode_head_sizes = backend.fused_head_sizes + backend.fused_decode_head_sizes
    fuses_on_stock_ops = may_fuse and model_spec.head_size in decode_head_sizes and portable_kv
    return Costs(
        model_spec,
        fixed_bytes=4 * MIB + split_bytes + model_spec.slack_bytes + in_flight_bytes,
        token_bytes=(LAYERS_IN_FLIGHT + 1) * (model_spec.token_bytes + absorbed_bytes),
        score_bytes=prefill_score_bytes if portable_kv else 0,
        context_bytes=LAYERS_IN_FLIGHT * (layer_copy_bytes + expanded_bytes),
        masked_windows=windows if is_fused and backend.expands_masks else (),
        split_product_bytes=_SPLIT_PRODUCT_ROWS * widest_row_bytes if splits_matmuls else 0,
        row_context_bytes=TOKEN_ID_BYTES + (scattered_bytes if portable_kv else 0),
        row_state_bytes=row_state_bytes,
        draft_state_bytes=saved_bytes if model_spec.rolls_back else row_state_bytes,
        row_tape_bytes=tape_bytes if fast.cpu_kernels else 0,
        sampled_logit_copies=_FUSED_LOGIT_COPIES if fuses_sampling else _SAMPLED_LOGIT_COPIES,
        copied_prefix_tokens=_COPIED_PREFIX_BYTES // layer_copy_bytes if fuses_on_stock_ops else 0,
        padded=_padded_pools(portable_kv, states, scattered_bytes) if model_spec.batches else {},
        has_fused_tower=_has_fused_tower(model_spec, backend, fast),
    )


def _has_fused_tower(model_spec: ModelSpec, backend: Platform, fast: FastPathSettings) -> bool:
    if not (vision := model_spec.available_vision):
        return False
    if fast.cpu_kernels:
        return vision.head_size <= MAX_CPU_HEAD_SIZE
    return model_spec.dtype != "float32" and vision.head_size in backend.fused_head_sizes


def _padded_pools(
    kv_caches: list[KVCacheSpec], states: list[KVCacheSpec], work_bytes: int
) -> dict[KVCacheGroup, PaddedPool]:
    """Return the cost of padding for each KV cache group that the portable backend holds.

    `work_bytes` is a decode step's working memory for each token of a page.
    """
    state_bytes = sum(cache.bytes(0, 0) for cache in states)
    pools = {}
    if states:
        # An empty slot costs as much as a sequence's: the state, and two copies during a step.
        pools[RECURRENT_STATE] = PaddedPool(3 * state_bytes)
    for cache_group in dict.fromkeys(cache.pool for cache in kv_caches if cache.pool.paged):
        members = [cache for cache in kv_caches if cache.pool == cache_group]
        token_bytes = work_bytes + sum(cache.layers * cache.layer_bytes for cache in members)
        pools[cache_group] = PaddedPool(
            PAGE_TOKENS * token_bytes, min(cache.layers for cache in members)
        )
    return pools
