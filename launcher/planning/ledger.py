"""How the budget is spent, line by line."""

from dataclasses import dataclass

from launcher.memory.model_spec import PAGE_TOKENS, CacheKind, KVCacheSpec
from launcher.memory.padding import PADDING_SHARE
from launcher.planning.memory_estimate import MemoryEstimate, graph_ops, largest_chunk, longest
from launcher.settings.sizes import format_size

OVERHEAD, WEIGHTS, ACTIVATIONS = "runtime overhead", "weights", "prefill activations"
LISTENER, QUEUE, TRANSFERS = "server process", "request queue", "disk transfers"
GRAMMAR_CHECKER = "grammar checker"
ADAPTER, DRAFT = "adapter", "draft model"
PROMPT_CACHE, BUFFER_CACHE, PADDING = "prompt cache", "buffer cache", "batch padding"

CACHE_LINES: dict[CacheKind, str] = {
    "full": "full KV",
    "sliding": "sliding KV",
    "recurrent": "recurrent state",
    "conv": "convolutional state",
}


@dataclass(frozen=True)
class Line:
    name: str
    bytes: int  # what is charged to the budget
    basis: str
    uncharged_bytes: int = 0  # the size of a part that our engine does not load


def default_context(fit: MemoryEstimate, held_bytes: int) -> int:
    """The longest request that leaves the buffer cache and `held_bytes` whole."""
    settings = fit.settings
    most = fit.longest_context()
    room = fit.room_bytes(most) - (settings.allocator.cache_limit or 0) - held_bytes

    def fits(context: int) -> bool:
        draft = fit.draft.model_spec.cache_bytes(context, 1) if fit.draft else 0
        return fit.costs.request_bytes(context, settings.batch.prefill_step) + draft <= room

    return longest(most, fits) or fit.short_context


def media_lines(fit: MemoryEstimate, media_tokens: int) -> list[Line]:
    """What another engine would load as well. It is charged only when media tokens are named."""
    lines = [
        Line(part.name, part.bytes, part.basis)
        if media_tokens
        else Line(part.name, 0, f"{part.basis}; not loaded, so not charged", part.bytes)
        for part in fit.model_spec.unloaded
    ]
    if media_tokens:
        kv = sum(g.layers * g.layer_bytes for g in fit.model_spec.caches if g.kind == "full")
        basis = f"estimate: KV and encoder activations for {media_tokens:,} tokens"
        lines.append(Line("media tokens", media_tokens * (kv + fit.costs.token_bytes), basis))
    return lines


def request_lines(fit: MemoryEstimate, context: int) -> list[Line]:
    """What requests hold outside the engine."""
    intake = "request bodies, and the tokenizer's work on two prompts"
    queue = "connections and waiting requests (server.queue_memory)"
    checker = "a process that tries each request's schemas (server.grammar_memory)"
    lines = (
        Line("request intake", fit.intake_bytes(context), intake),
        Line(QUEUE, fit.queue_bytes(context), queue),
        Line(GRAMMAR_CHECKER, fit.grammar_checker_bytes, checker),
    )
    return [line for line in lines if line.bytes]


def make_ledger(fit: MemoryEstimate, context: int, media_tokens: int) -> tuple[Line, ...]:
    shape, settings = fit.model_spec, fit.settings
    media = media_lines(fit, media_tokens)
    served = max(context, fit.longest_context())
    room = fit.room_bytes(served) - sum(line.bytes for line in media)

    def fits(chunk: int) -> bool:
        return fit.costs.request_bytes(context, chunk) <= room

    chunk = largest_chunk(settings.batch.prefill_step, fit.min_chunk, fits)
    lines = [Line(OVERHEAD, fit.overhead_bytes, "estimate; measured at start-up")]
    lines += request_lines(fit, served)
    if fit.grammar_bytes:
        basis = "for llguidance; each grammar in use is charged at admission"
        lines.append(Line("grammar tables", fit.grammar_bytes, basis))
    if fit.transfer_bytes:
        basis = "blocks on their way to and from the disk (prompt_cache.disk)"
        lines.append(Line(TRANSFERS, fit.transfer_bytes, basis))
    if fit.link_bytes:
        basis = f"MLX's buffers for the {settings.cluster.transport} (cluster.transport)"
        lines.append(Line("cluster links", fit.link_bytes, basis))
    if settings.cuda.graphs is not None:
        ops = graph_ops(settings, fit.hardware.backend)
        cached = f"{settings.cuda.graph_cache_size} cached graphs of {ops} operations"
        basis = f"estimate for {cached}" if settings.cuda.graphs else "cuda.graphs is off"
        lines.append(Line("CUDA graphs", fit.graph_bytes, basis))
    lines.append(Line(WEIGHTS, shape.weights_bytes - shape.adapter_bytes, shape.weights_basis))
    if shape.adapter:
        basis = "its low-rank matrices" if shape.adapter_bytes else "it replaces weights"
        lines.append(Line(ADAPTER, shape.adapter_bytes, basis))
    for kind, name in CACHE_LINES.items():
        if groups := [group for group in shape.caches if group.kind == kind]:
            source = "rough formula" if shape.unsupported_reason else "mlx-lm's cache classes"
            basis = f"{source}: {' + '.join(map(_describe, groups))}"
            lines.append(Line(name, sum(group.bytes(context, chunk) for group in groups), basis))
    basis = f"estimate for chunks of {min(chunk, context):,} tokens; measured at start-up"
    lines.append(Line(ACTIVATIONS, fit.costs.working_bytes(context, chunk), basis))

    elastic = [
        (PROMPT_CACHE, settings.prompt_cache.limit or 0, "prompt_cache.limit"),
        (BUFFER_CACHE, settings.allocator.cache_limit or 0, "allocator.cache_limit"),
    ]
    if padding := _padding_bytes(fit, context, chunk):
        elastic.insert(1, (PADDING, padding, f"{PADDING_SHARE:.0%} of the KV, and a page a row"))
    if fit.draft:
        draft = fit.draft.model_spec
        lines.append(Line(DRAFT, draft.weights_bytes, draft.weights_basis))
        elastic.append(("draft cache", draft.cache_bytes(context, chunk), "one sequence"))
    left = max(room - fit.costs.request_bytes(context, chunk), 0)
    for name, limit, source in reversed(elastic):
        basis = f"up to {format_size(limit)} ({source}); gives way to requests"
        lines.append(Line(name, min(limit, left), basis))
        left -= lines[-1].bytes
    return (*lines, *media)


def _padding_bytes(fit: MemoryEstimate, context: int, chunk: int) -> int:
    pools = fit.costs.padded.items()
    return sum(x.block_bytes * x.wanted(pool.most_pages(context, chunk), 1) for pool, x in pools)


def _describe(group: KVCacheSpec) -> str:
    text = f"{group.layers} layers x {group.layer_bytes:,} B" + (" a token" if group.is_kv else "")
    window = f", window {group.window:,}" if group.window else ""
    if group.window and group.pool.paged:
        window += f", held in pages of {PAGE_TOKENS}"
    return text + window + (f", {group.bits}-bit" if group.bits else "")
