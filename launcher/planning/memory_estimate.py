"""How a model and its requests fit into a budget."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from launcher.hardware.machine import Hardware
from launcher.memory.costs import MIN_CHUNK, Costs, estimate_costs
from launcher.memory.grammars import CHECKER_PROCESS_BYTES, tables_bytes
from launcher.memory.model_spec import PAGE_TOKENS, ModelSpec
from launcher.planning.cluster.links import link_bytes
from launcher.planning.disk_cache import transfer_bytes
from launcher.planning.ledger import fixed_bytes
from launcher.settings.schema import Settings
from launcher.settings.sizes import KIB, MIB

# Our two Python processes, measured on x86-64 Linux with tokenizers of 49,000 to 152,000 entries.
LISTENER_BYTES = ENGINE_PROCESS_BYTES = 100 * MIB
FOLLOWER_BYTES = 48 * MIB  # in place of the listener, on a cluster's ranks above 0
SHARE_MARGIN_BYTES = 16 * MIB  # a share may be cut to fit, and start-up measures a little more
VOCABULARY_ENTRY_BYTES = 700
TOKENIZER_FILE_FACTOR = 18  # a loaded tokenizer against its file; the lower estimate counts
TOKENIZER_BYTES_PER_TOKEN = 400  # one prompt is tokenized at a time
BODY_COPIES = 4  # a body is held as bytes, as parsed text, as a rendered prompt and as its UTF-8
QUEUE_BYTES_PER_TOKEN = 16  # beside server.queue_memory, so that the longest prompt can wait
QUEUE_BYTES_PER_ROW = 160 * KIB  # so that there are connections enough to fill a batch


def default_max_body(context: int) -> int:
    return max(4 * MIB, 64 * context)


def small_body_bytes(max_body: int) -> int:
    """Return the size up to which a body is parsed beside a larger one, and not after it."""
    return max_body // 16


def default_queue_memory(left_bytes: int, rows: int) -> int:
    return max(min(left_bytes // 32, 256 * MIB), 8 * MIB, rows * QUEUE_BYTES_PER_ROW)


def default_grammar_memory(left_bytes: int) -> int:
    return max(min(left_bytes // 16, 128 * MIB), 16 * MIB)


@dataclass(frozen=True)
class MemoryEstimate:
    """A model under a budget, with the settings as they stand."""

    budget_bytes: int
    hardware: Hardware
    settings: Settings
    costs: Costs
    draft: Costs | None
    with_server: bool = True  # False where the budget is the engine's alone

    @classmethod
    def of(
        cls,
        budget_bytes: int,
        hardware: Hardware,
        settings: Settings,
        shape: ModelSpec,
        draft: ModelSpec | None,
        with_server: bool = True,
    ) -> "MemoryEstimate":
        def costs(each: ModelSpec) -> Costs:
            return estimate_costs(each, hardware.backend, settings.fast)

        of_draft = costs(draft) if draft else None
        with_server = with_server and not settings.cluster.rank
        return cls(budget_bytes, hardware, settings, costs(shape), of_draft, with_server)

    @property
    def model_spec(self) -> ModelSpec:
        return self.costs.model_spec

    @property
    def tokenizer_bytes(self) -> int:
        tokenizer = VOCABULARY_ENTRY_BYTES * self.model_spec.vocab_size
        if file_bytes := self.model_spec.tokenizer_file_bytes:
            tokenizer = min(tokenizer, TOKENIZER_FILE_FACTOR * file_bytes)
        return tokenizer

    @property
    def overhead_bytes(self) -> int:
        beside = LISTENER_BYTES + self.tokenizer_bytes if self.with_server else SHARE_MARGIN_BYTES
        processes = ENGINE_PROCESS_BYTES + (
            FOLLOWER_BYTES if self.settings.cluster.rank else beside
        )
        return self.hardware.backend.overhead_bytes + (processes if self.hardware.shared else 0)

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
        """Host memory for llguidance's tables. Admission counts each grammar."""
        samples_here = self.hardware.shared and not self.settings.cluster.rank
        return tables_bytes(self.model_spec.vocab_size) if samples_here else 0

    @property
    def transfer_bytes(self) -> int:
        return transfer_bytes(self.model_spec) if self.settings.prompt_cache.disk else 0

    @property
    def link_bytes(self) -> int:
        return link_bytes(self.settings.cluster, self.hardware)

    @property
    def weights_bytes(self) -> int:
        return self.model_spec.weights_bytes + (
            self.draft.model_spec.weights_bytes if self.draft else 0
        )

    @property
    def min_chunk(self) -> int:
        batch = self.settings.batch
        return min(MIN_CHUNK, batch.prefill_step, batch.mixed_prefill_step)

    @property
    def context_limit(self) -> int:
        return self.settings.kv.max_context or self.model_spec.context_limit

    @property
    def short_context(self) -> int:
        """A plan that cannot hold one request of this length does not fit."""
        return min(PAGE_TOKENS, self.context_limit)

    def intake_bytes(self, context: int) -> int:
        """Host memory for parsing and tokenizing one large body and one small one."""
        if not (self.hardware.shared and self.with_server):
            return 0
        body = self.settings.server.max_body or default_max_body(context)
        small_body = small_body_bytes(body)
        tokens = context + min(context, small_body)
        return BODY_COPIES * (body + small_body) + TOKENIZER_BYTES_PER_TOKEN * tokens

    @property
    def default_queue_memory(self) -> int:
        left = self.budget_bytes - self.overhead_bytes - self.weights_bytes
        return default_queue_memory(left, self.settings.batch.parallel)

    @property
    def default_grammar_memory(self) -> int:
        return default_grammar_memory(self.budget_bytes - self.overhead_bytes - self.weights_bytes)

    @property
    def grammar_checker_bytes(self) -> int:
        """Host memory for the process that compiles each grammar before an engine does."""
        if not (self.hardware.shared and self.with_server):
            return 0
        limit = self.settings.server.grammar_memory
        return CHECKER_PROCESS_BYTES + (self.default_grammar_memory if limit is None else limit)

    def queue_bytes(self, context: int) -> int:
        """Host memory for connections, and for what their requests hold in both processes."""
        if not (self.hardware.shared and self.with_server):
            return 0
        given = self.settings.server.queue_memory
        size = self.default_queue_memory if given is None else given
        return size + QUEUE_BYTES_PER_TOKEN * context

    def room_bytes(self, context: int) -> int:
        """What is left for requests and caches, in a server that takes this context."""
        return self.budget_bytes - fixed_bytes(self, context)

    def spare_bytes(self, context: int, chunk: int | None = None, requests: int = 1) -> int:
        """What is left beside `requests` of this length; negative when they do not fit."""
        needed = self.costs.request_bytes(context, chunk or self.min_chunk, requests)
        return self.room_bytes(context) - max(needed, self.model_spec.load_bytes)

    def within_kv_budget(self, context: int, requests: int = 1) -> bool:
        cap = self.settings.kv.budget
        return cap is None or requests * self.model_spec.cache_bytes(context, self.min_chunk) <= cap

    def holds(self, context: int, requests: int = 1) -> bool:
        spare = self.spare_bytes(context, requests=requests)
        return spare >= 0 and self.within_kv_budget(context, requests)

    def longest_context(self, requests: int = 1) -> int:
        return longest(self.context_limit, lambda context: self.holds(context, requests))

    def longest_chat(self, costs: Costs, room_bytes: int, most: int) -> int:
        """`most`, or less where a long chat could not keep its snapshot beside it."""
        if not self.settings.prompt_cache.enabled:
            return most
        length = longest(most, lambda n: costs.chat_bytes(n, self.min_chunk) <= room_bytes)
        return length if length >= self.short_context else most


def longest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest length up to `limit` that fits, or 0."""
    return bisect_right(range(1, limit + 1), False, key=lambda length: not fits(length))


def largest_chunk(step: int, least: int, fits: Callable[[int], bool]) -> int:
    """Halve a prefill step until it fits, but not below `least`."""
    while step > least and not fits(step):
        step = max(step // 2, least)
    return step
