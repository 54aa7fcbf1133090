"""Estimate how much of a budget is left for requests, and how long a context fits in it."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from launcher.hardware.machine import Hardware
from launcher.memory.costs import MIN_CHUNK, Costs, estimate_costs
from launcher.memory.grammars import CHECKER_PROCESS_BYTES, tables_bytes
from launcher.memory.image_decoding import LIBRARY_BYTES, DecodeLimits, default_decode_memory
from launcher.memory.model_spec import (
    HEAD_BACKLOG_TOKENS,
    MAX_STEP_DRAFT_TOKENS,
    PAGE_TOKENS,
    ModelSpec,
)
from launcher.memory.pooling_costs import estimate_pooling_costs
from launcher.planning.cluster.links import link_bytes
from launcher.planning.disk_cache import transfer_bytes
from launcher.planning.ledger import fixed_bytes
from launcher.settings.schema import Settings
from launcher.settings.sizes import KIB, MIB

# Our two Python processes, measured on x86-64 Linux with tokenizers of 49,000 to 152,000 entries.
LISTENER_BYTES = 100 * MIB
ENGINE_PROCESS_BYTES = 100 * MIB
VISION_LIBRARY_BYTES = 18 * MIB  # mlx-vlm's tower modules and Pillow, in the engine's process
FOLLOWER_BYTES = 48 * MIB  # replaces the HTTP server's process on a cluster's ranks above 0
# One of several models may get a share that only just fits, and start-up measures a little more.
SHARE_MARGIN_BYTES = 16 * MIB
VOCABULARY_ENTRY_BYTES = 700
TOKENIZER_FILE_FACTOR = 18  # a loaded tokenizer's size, as a multiple of its file's
TOKENIZER_BYTES_PER_TOKEN = 400  # one prompt is tokenized at a time
BODY_COPIES = 4  # a body is held as bytes, as parsed text, as a rendered prompt and as its UTF-8
QUEUE_BYTES_PER_TOKEN = 16  # added to server.queue_memory, so that the longest prompt can wait
QUEUE_BYTES_PER_SEQ = 160 * KIB  # allows enough connections to fill a batch
# A draft head's backlog is stacked, normed, joined with embeddings and projected to q, k and v.
_BACKLOG_COPIES = 12
# The head's passes for two steps are in flight together. Each has its logits joined to its hidden
# states, apart from them, and in float32.
_HEAD_LOGIT_COPIES = 6


def default_max_body(context: int) -> int:
    """Return a limit on HTTP body size that admits a prompt of `context` tokens."""
    return max(4 * MIB, 64 * context)


def small_body_bytes(max_body: int) -> int:
    """Return the size up to which a body is parsed at once, without waiting for a larger one."""
    return max_body // 16


def default_queue_memory(left_bytes: int, max_num_seqs: int) -> int:
    """Return the default of server.queue_memory, given what the weights and overhead leave."""
    return max(min(left_bytes // 32, 256 * MIB), 8 * MIB, max_num_seqs * QUEUE_BYTES_PER_SEQ)


def default_grammar_memory(left_bytes: int) -> int:
    """Return the default of server.grammar_memory, given what the weights and overhead leave."""
    return max(min(left_bytes // 16, 128 * MIB), 16 * MIB)


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory arithmetic for one model, one budget and one set of settings.

    Our processes' host memory is charged only if `hardware.shared`, since the budget of a discrete
    GPU covers just its own memory.
    """

    budget_bytes: int
    hardware: Hardware
    settings: Settings
    costs: Costs
    draft: Costs | None
    with_server: bool = True  # False if the HTTP server's memory is not charged to this budget

    @classmethod
    def of(
        cls,
        budget_bytes: int,
        hardware: Hardware,
        settings: Settings,
        model_spec: ModelSpec,
        draft: ModelSpec | None,
        with_server: bool = True,
    ) -> "MemoryEstimate":
        """Build an estimate from model specs. In a cluster, only rank 0 runs the HTTP server."""
        estimator = estimate_pooling_costs if model_spec.pooling else estimate_costs
        costs = estimator(model_spec, hardware.backend, settings.fast)
        draft_costs = estimate_costs(draft, hardware.backend, settings.fast) if draft else None
        with_server = with_server and not settings.cluster.rank
        return cls(budget_bytes, hardware, settings, costs, draft_costs, with_server)

    @property
    def model_spec(self) -> ModelSpec:
        return self.costs.model_spec

    @property
    def tokenizer_bytes(self) -> int:
        """The size of a loaded tokenizer: the lower of the estimates by vocabulary and by file."""
        size_bytes = VOCABULARY_ENTRY_BYTES * self.model_spec.vocab_size
        if file_bytes := self.model_spec.tokenizer_file_bytes:
            size_bytes = min(size_bytes, TOKENIZER_FILE_FACTOR * file_bytes)
        return size_bytes

    @property
    def overhead_bytes(self) -> int:
        """The memory of the backend's runtime, the engine process and that process's parent."""
        backend = self.hardware.backend
        runtime_bytes = backend.overhead_bytes
        if self.model_spec.pooling:
            runtime_bytes = backend.pooling_overhead_bytes or runtime_bytes
        if not self.hardware.shared:
            return runtime_bytes
        if self.settings.cluster.rank:
            parent_bytes = FOLLOWER_BYTES
        elif self.with_server:
            parent_bytes = LISTENER_BYTES + self.tokenizer_bytes
        else:
            parent_bytes = SHARE_MARGIN_BYTES
        library_bytes = VISION_LIBRARY_BYTES if self.model_spec.vision else 0
        return runtime_bytes + ENGINE_PROCESS_BYTES + library_bytes + parent_bytes

    @property
    def graph_ops(self) -> int:
        """The number of operations in one of MLX's CUDA graphs."""
        return self.settings.mlx.max_ops_per_buffer or self.hardware.backend.graph_ops

    @property
    def graph_bytes(self) -> int:
        """The size of MLX's CUDA graph cache when it is full.

        All of it is charged, because varied traffic keeps adding graphs and none is evicted until
        the cache is full.
        """
        cuda = self.settings.cuda
        num_graphs = (cuda.graph_cache_size or 0) if cuda.graphs else 0
        return num_graphs * self.graph_ops * self.hardware.backend.graph_op_bytes

    @property
    def grammar_bytes(self) -> int:
        """Host memory for llguidance's token tables. Each grammar is charged at admission."""
        samples_here = self.hardware.shared and not self.settings.cluster.rank
        has_grammars = samples_here and not self.model_spec.pooling
        return tables_bytes(self.model_spec.vocab_size) if has_grammars else 0

    @property
    def transfer_bytes(self) -> int:
        """The memory for the blocks that are moving to or from the disk cache."""
        return transfer_bytes(self.model_spec) if self.settings.prompt_cache.disk else 0

    @property
    def draft_log_bytes(self) -> int:
        """The two buffers in which CUDA's kernels keep draft tokens out of recurrent state."""
        settings = self.settings
        depth = settings.model.lookup_tokens
        if self.drafter_bytes or settings.cluster.nodes:  # only rank 0 knows of a draft model
            depth = max(depth, settings.model.draft_tokens + 1)
        num_tokens = min(depth * settings.batch.parallel, MAX_STEP_DRAFT_TOKENS)
        caches = self.model_spec.caches + (self.draft.model_spec.caches if self.draft else ())
        token_bytes = sum(cache.layers * cache.update_bytes for cache in caches if cache.has_kernel)
        return 2 * num_tokens * token_bytes if settings.fast.paged_attention else 0

    @property
    def link_bytes(self) -> int:
        return link_bytes(self.settings.cluster, self.hardware)

    @property
    def weights_bytes(self) -> int:
        """The size of the model's weights, with its adapter, tower and draft model or head."""
        return self.model_spec.weights_bytes + self.tower_bytes + self.drafter_bytes

    @property
    def tower_bytes(self) -> int:
        return self.model_spec.vision.weights_bytes if self.model_spec.vision else 0

    @property
    def drafter_bytes(self) -> int:
        """The size of the weights of the draft model or head."""
        drafter = self.draft.model_spec if self.draft else self.model_spec.draft_head
        return drafter.weights_bytes if drafter else 0

    @property
    def head_work_bytes(self) -> int:
        """A draft head's backlog of hidden states, its pass over them, and its logits."""
        model_spec = self.model_spec
        if not model_spec.draft_head:
            return 0
        backlog_bytes = HEAD_BACKLOG_TOKENS * model_spec.draft_head.hidden_bytes
        logits_bytes = (1 + MAX_STEP_DRAFT_TOKENS) * model_spec.vocab_size * model_spec.item_bytes
        return _BACKLOG_COPIES * backlog_bytes + _HEAD_LOGIT_COPIES * logits_bytes

    @property
    def min_chunk(self) -> int:
        """The fewest tokens to which a prefill chunk shrinks when memory is short.

        A picture whose tokens all see one another must lie in one chunk.
        """
        batch = self.settings.batch
        vision = self.model_spec.vision
        image_tokens = vision.max_tokens if vision and vision.is_bidirectional else 0
        return max(min(MIN_CHUNK, batch.prefill_step, batch.mixed_prefill_step), image_tokens)

    @property
    def context_limit(self) -> int:
        return self.settings.kv.max_context or self.model_spec.context_limit

    @property
    def short_context(self) -> int:
        """The least context that a plan must hold, for one request, to count as fitting.

        With vision, that includes the largest picture.
        """
        vision = self.model_spec.vision
        return min(PAGE_TOKENS + (vision.max_tokens if vision else 0), self.context_limit)

    def intake_bytes(self, context: int) -> int:
        """Return the host memory for parsing and tokenizing one large body and one small one."""
        if not (self.hardware.shared and self.with_server):
            return 0
        body_bytes = self.settings.server.max_body or default_max_body(context)
        small_body = small_body_bytes(body_bytes)
        num_tokens = context + min(context, small_body)
        return BODY_COPIES * (body_bytes + small_body) + TOKENIZER_BYTES_PER_TOKEN * num_tokens

    @property
    def default_queue_memory(self) -> int:
        left_bytes = self.budget_bytes - self.overhead_bytes - self.weights_bytes
        return default_queue_memory(left_bytes, self.settings.batch.parallel)

    @property
    def default_grammar_memory(self) -> int:
        return default_grammar_memory(self.budget_bytes - self.overhead_bytes - self.weights_bytes)

    @property
    def grammar_checker_bytes(self) -> int:
        """Host memory for the process that compiles each grammar before an engine does."""
        if not (self.hardware.shared and self.with_server):
            return 0
        limit = self.settings.server.grammar_memory
        if self.model_spec.pooling and not limit:  # no model of this server takes a grammar
            return 0
        return CHECKER_PROCESS_BYTES + (self.default_grammar_memory if limit is None else limit)

    @property
    def default_decode_memory(self) -> int:
        return default_decode_memory(self.budget_bytes - self.overhead_bytes - self.weights_bytes)

    @property
    def image_decoding_bytes(self) -> int:
        """Host memory for Pillow, and for the one picture that it is decoding."""
        vision = self.model_spec.vision
        if not (vision and self.hardware.shared and self.with_server):
            return 0
        limit = self.settings.media.decode_memory
        limits = DecodeLimits.of(vision, self.default_decode_memory if limit is None else limit)
        return LIBRARY_BYTES + limits.memory_bytes

    def queue_bytes(self, context: int) -> int:
        """Return the host memory for connections, and for their requests in both processes."""
        if not (self.hardware.shared and self.with_server):
            return 0
        limit = self.settings.server.queue_memory
        size_bytes = self.default_queue_memory if limit is None else limit
        return size_bytes + QUEUE_BYTES_PER_TOKEN * context

    def available_bytes(self, context: int) -> int:
        """Return the memory left for requests and caches after the fixed costs.

        `context` is the longest request that the server accepts, with which some fixed costs grow.
        """
        return self.budget_bytes - fixed_bytes(self, context)

    def spare_bytes(self, context: int, chunk: int | None = None, requests: int = 1) -> int:
        """Return the memory left while `requests` requests of `context` tokens run.

        The result is negative if they do not fit, or if the scratch space for loading the weights
        does not.
        """
        needed_bytes = self.costs.request_bytes(context, chunk or self.min_chunk, requests)
        return self.available_bytes(context) - max(needed_bytes, self.model_spec.load_bytes)

    def within_kv_budget(self, context: int, requests: int = 1) -> bool:
        """Return whether the caches of these requests stay within kv.budget, if it is set."""
        cap = self.settings.kv.budget
        return cap is None or requests * self.model_spec.cache_bytes(context, self.min_chunk) <= cap

    def holds(self, context: int, requests: int = 1) -> bool:
        """Return whether `requests` requests of `context` tokens fit at once."""
        spare_bytes = self.spare_bytes(context, requests=requests)
        return spare_bytes >= 0 and self.within_kv_budget(context, requests)

    def longest_context(self, requests: int = 1) -> int:
        """Return the longest context at which `requests` requests fit at once, or 0."""
        return longest(self.context_limit, lambda context: self.holds(context, requests))

    def largest_image(self) -> int:
        """Return the highest media.max_pixels at which a request with one such picture fits."""
        vision = self.model_spec.vision
        if not vision:
            return 0

        def fits(max_pixels: int) -> bool:
            resized = replace(vision, max_pixels=max_pixels)
            costs = replace(self.costs, model_spec=self.model_spec.with_vision(resized))
            estimate = replace(self, costs=costs)
            return resized.max_tokens < self.context_limit and estimate.holds(
                estimate.short_context
            )

        return longest(vision.layout.max_pixels, fits)

    def longest_chat(self, costs: Costs, available_bytes: int, max_context: int) -> int:
        """Lower `max_context` until a long chat and its prompt-cache snapshot fit together.

        Without the snapshot, each turn would prefill the chat again. If not even a short context
        leaves room for one, `max_context` is returned unchanged.
        """
        if not self.settings.prompt_cache.enabled:
            return max_context

        def chat_fits(context: int) -> bool:
            return costs.chat_bytes(context, self.min_chunk) <= available_bytes

        length = longest(max_context, chat_fits)
        return length if length >= self.short_context else max_context


def longest(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest length up to `limit` that fits, or 0. The search is a bisection."""
    return bisect_right(range(1, limit + 1), False, key=lambda length: not fits(length))


def largest_chunk(step: int, min_chunk: int, fits: Callable[[int], bool]) -> int:
    """Halve a prefill step until it fits, but not below `min_chunk`."""
    while step > min_chunk and not fits(step):
        step = max(step // 2, min_chunk)
    return step
