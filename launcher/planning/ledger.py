"""The lines of the ledger, which shows how the budget is spent.

`FIXED_COSTS` lists the memory that is set aside before any request is admitted. The capacity for
requests, the ledger, the "does not fit" message and the multi-model plan are all computed from that
list, so a new use of memory is one more entry in it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from launcher.memory.model_spec import CacheKind
from launcher.memory.vision_spec import VisionSpec

if TYPE_CHECKING:
    from launcher.planning.memory_estimate import MemoryEstimate

# The names of the lines that other modules look up.
OVERHEAD = "runtime overhead"
QUEUE = "request queue"
GRAMMAR_CHECKER = "grammar checker"
TRANSFERS = "disk transfers"
WEIGHTS = "weights"
ADAPTER = "adapter"
DRAFT = "draft model"
DRAFT_HEAD = "draft head"
LISTENER = "server process"  # only in a multi-model plan; otherwise it is part of OVERHEAD
ACTIVATIONS = "prefill activations"
VISION_ACTIVATIONS = "vision activations"
PROMPT_CACHE = "prompt cache"
BUFFER_CACHE = "buffer cache"
PADDING = "batch padding"
CACHE_LINES: dict[CacheKind, str] = {
    "full": "full KV",
    "sliding": "sliding KV",
    "recurrent": "recurrent state",
    "conv": "convolutional state",
}

_THREAD_BYTES = 2 * 2**20  # the stack of the largest CPU kernel, and attention's split states
_TAPES_LAYER_BYTES = 2**20  # a layer's operations, in all the steps that are kept for replay

# "overhead" and "weights" are the subtotals of the "does not fit" message, which counts the other
# two categories as part of the request. "server" is what the HTTP server holds for requests, and
# a multi-model plan charges it once for all models. "engine" is the engine's tables and buffers.
Category = Literal["overhead", "weights", "server", "engine"]


@dataclass(frozen=True)
class Line:
    """One use of memory, as `launch explain` shows it."""

    name: str
    bytes: int  # what is charged to the budget
    basis: str  # where the figure comes from
    uncharged_bytes: int = 0  # the size of weights that our engine does not load


@dataclass(frozen=True)
class FixedCost:
    """How to compute one line whose size does not depend on which requests are running.

    Planning calls `bytes` inside bisections, so it must be cheap. `basis` is called only when a
    ledger is drawn.
    """

    name: str
    category: Category
    bytes: Callable[["MemoryEstimate", int], int]  # given the longest context that is served
    basis: Callable[["MemoryEstimate"], str]
    is_listed_at_zero: Callable[["MemoryEstimate"], bool] = lambda _: False


def _cpu_kernels_bytes(estimate: "MemoryEstimate") -> int:
    fast = estimate.settings.fast
    tapes_bytes = _TAPES_LAYER_BYTES * estimate.model_spec.num_layers
    return _THREAD_BYTES * (fast.cpu_threads or 1) + tapes_bytes if fast.cpu_kernels else 0


def _links_basis(estimate: "MemoryEstimate") -> str:
    return f"MLX's buffers for the {estimate.settings.cluster.transport} (cluster.transport)"


def _graphs_basis(estimate: "MemoryEstimate") -> str:
    cuda = estimate.settings.cuda
    if not cuda.graphs:
        return "cuda.graphs is off"
    return f"estimate for {cuda.graph_cache_size} cached graphs of {estimate.graph_ops} operations"


def _base_weights_bytes(estimate: "MemoryEstimate", _context: int) -> int:
    return estimate.model_spec.weights_bytes - estimate.model_spec.adapter_bytes


def _adapter_basis(estimate: "MemoryEstimate") -> str:
    return "its low-rank matrices" if estimate.model_spec.adapter_bytes else "it replaces weights"


def _head_basis(estimate: "MemoryEstimate") -> str:
    head = estimate.model_spec.draft_head
    return f"{head.kind}, {head.name or 'inside the model'}: {head.weights_basis}" if head else ""


def _vision_cost(
    name: str,
    category: Category,
    size_bytes: Callable[[VisionSpec, "MemoryEstimate"], int],
    basis: Callable[[VisionSpec], str],
) -> FixedCost:
    """Return a cost that only a model with its vision tower has."""

    def bytes_of(estimate: "MemoryEstimate", _context: int) -> int:
        return size_bytes(estimate.model_spec.vision, estimate) if estimate.model_spec.vision else 0

    def basis_of(estimate: "MemoryEstimate") -> str:
        return basis(estimate.model_spec.vision) if estimate.model_spec.vision else ""

    return FixedCost(name, category, bytes_of, basis_of)


# In the order of the ledger.
FIXED_COSTS = (
    FixedCost(
        OVERHEAD,
        "overhead",
        bytes=lambda estimate, _: estimate.overhead_bytes,
        basis=lambda _: "estimate; measured at start-up",
    ),
    FixedCost(
        "request intake",
        "server",
        bytes=lambda estimate, context: estimate.intake_bytes(context),
        basis=lambda _: "request bodies, and the tokenizer's work on two prompts",
    ),
    FixedCost(
        QUEUE,
        "server",
        bytes=lambda estimate, context: estimate.queue_bytes(context),
        basis=lambda _: "connections and waiting requests (server.queue_memory)",
    ),
    FixedCost(
        GRAMMAR_CHECKER,
        "server",
        bytes=lambda estimate, _: estimate.grammar_checker_bytes,
        basis=lambda _: "a process that tries each request's schemas (server.grammar_memory)",
    ),
    FixedCost(
        "image decoding",
        "server",
        bytes=lambda estimate, _: estimate.image_decoding_bytes,
        basis=lambda _: "Pillow, and one image at a time (media.decode_memory)",
    ),
    FixedCost(
        "grammar tables",
        "engine",
        bytes=lambda estimate, _: estimate.grammar_bytes,
        basis=lambda _: "for llguidance; each grammar in use is charged at admission",
    ),
    FixedCost(
        TRANSFERS,
        "engine",
        bytes=lambda estimate, _: estimate.transfer_bytes,
        basis=lambda _: "blocks on their way to and from the disk (prompt_cache.disk)",
    ),
    FixedCost(
        "draft log",
        "engine",
        bytes=lambda estimate, _: estimate.draft_log_bytes,
        basis=lambda _: "draft tokens that wait to enter recurrent state",
    ),
    FixedCost(
        "CPU kernels",
        "engine",
        bytes=lambda estimate, _: _cpu_kernels_bytes(estimate),
        basis=lambda _: "each thread's scratch memory (fast.cpu_threads), and recorded steps",
    ),
    FixedCost(
        "cluster links",
        "overhead",
        bytes=lambda estimate, _: estimate.link_bytes,
        basis=_links_basis,
    ),
    FixedCost(
        "CUDA graphs",
        "overhead",
        bytes=lambda estimate, _: estimate.graph_bytes,
        basis=_graphs_basis,
        is_listed_at_zero=lambda estimate: estimate.settings.cuda.graphs is not None,
    ),
    FixedCost(
        WEIGHTS,
        "weights",
        bytes=_base_weights_bytes,
        basis=lambda estimate: estimate.model_spec.weights_basis,
        is_listed_at_zero=lambda _: True,
    ),
    FixedCost(
        ADAPTER,
        "weights",
        bytes=lambda estimate, _: estimate.model_spec.adapter_bytes,
        basis=_adapter_basis,
        is_listed_at_zero=lambda estimate: bool(estimate.model_spec.adapter),
    ),
    FixedCost(
        DRAFT,
        "weights",
        bytes=lambda estimate, _: estimate.draft.model_spec.weights_bytes if estimate.draft else 0,
        basis=lambda estimate: estimate.draft.model_spec.weights_basis if estimate.draft else "",
    ),
    FixedCost(
        DRAFT_HEAD,
        "weights",
        bytes=lambda estimate, _: 0 if estimate.draft else estimate.drafter_bytes,
        basis=_head_basis,
    ),
    FixedCost(
        "draft head activations",
        "engine",
        bytes=lambda estimate, _: estimate.head_work_bytes,
        basis=lambda _: "estimate: its logits, and the hidden states that wait for it",
    ),
    _vision_cost(
        "vision tower",
        "weights",
        lambda vision, _: vision.weights_bytes,
        lambda vision: vision.weights_basis,
    ),
    _vision_cost(
        "image pixels",
        "engine",
        lambda vision, _: vision.pixels_bytes,
        lambda _: "the one image that is being encoded",
    ),
    _vision_cost(
        "encoder state",
        "engine",
        lambda vision, estimate: vision.state_bytes(estimate.costs.has_fused_tower),
        lambda _: "estimate: that image's hidden state, while other requests take their turn",
    ),
    _vision_cost(
        "encoder cache",
        "engine",
        lambda vision, _: vision.cache_bytes,
        lambda vision: f"the tower's output for {vision.cache_tokens:,} image tokens",
    ),
)


def fixed_bytes(estimate: "MemoryEstimate", context: int, category: Category | None = None) -> int:
    """Sum the fixed costs, or one category of them, for a server of `context` tokens."""
    return sum(
        cost.bytes(estimate, context) for cost in FIXED_COSTS if category in (None, cost.category)
    )


def fixed_lines(
    estimate: "MemoryEstimate", context: int, category: Category | None = None
) -> list[Line]:
    """Return the costs that `fixed_bytes` sums, as lines of the ledger."""
    lines = []
    for cost in FIXED_COSTS:
        if category in (None, cost.category):
            size_bytes = cost.bytes(estimate, context)
            if size_bytes or cost.is_listed_at_zero(estimate):
                lines.append(Line(cost.name, size_bytes, cost.basis(estimate)))
    return lines
