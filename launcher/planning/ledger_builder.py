"""Draw up one model's ledger: the fixed costs, then one request, then the caches."""

from launcher.memory.model_spec import PAGE_TOKENS, KVCacheSpec
from launcher.memory.padding import PADDING_SHARE
from launcher.memory.score_limit import within_score_limit
from launcher.planning.ledger import (
    ACTIVATIONS,
    BUFFER_CACHE,
    CACHE_LINES,
    DRAFT,
    PADDING,
    PROMPT_CACHE,
    VISION_ACTIVATIONS,
    Line,
    fixed_lines,
)
from launcher.planning.memory_estimate import MemoryEstimate, largest_chunk, longest
from launcher.settings.sizes import format_size


def default_context(estimate: MemoryEstimate, media_bytes: int) -> int:
    """Return the request length to draw the ledger for, when the user asked about none.

    That is the longest request that is served, or that fits beside `media_bytes`.
    """

    def fits(context: int) -> bool:
        return estimate.spare_bytes(context) >= media_bytes

    return longest(estimate.longest_context(), fits) or estimate.short_context


def media_lines(estimate: MemoryEstimate, media_tokens: int) -> list[Line]:
    """Return lines for the weights that only another engine would load, such as a vision tower.

    They are charged to the budget only if the user asked about `media_tokens`.
    """
    model_spec = estimate.model_spec
    if not media_tokens:
        return [
            Line(part.name, 0, f"{part.basis}; not loaded, so not charged", part.bytes)
            for part in model_spec.unloaded
        ]
    lines = [Line(part.name, part.bytes, part.basis) for part in model_spec.unloaded]
    kv_bytes = sum(
        cache.layers * cache.layer_bytes for cache in model_spec.caches if cache.kind == "full"
    )
    token_bytes = kv_bytes + estimate.costs.token_bytes
    basis = f"estimate: KV and encoder activations for {media_tokens:,} tokens"
    return [*lines, Line("media tokens", media_tokens * token_bytes, basis)]


def make_ledger(estimate: MemoryEstimate, context: int, media_tokens: int) -> tuple[Line, ...]:
    """Return how the budget is spent while one request of `context` tokens runs."""
    media = media_lines(estimate, media_tokens)
    max_context = max(context, estimate.longest_context())
    available_bytes = estimate.available_bytes(max_context) - sum(line.bytes for line in media)

    def fits(chunk: int) -> bool:
        is_modest = within_score_limit(estimate.costs, [(min(chunk, context), context)])
        return is_modest and estimate.costs.request_bytes(context, chunk) <= available_bytes

    chunk = largest_chunk(estimate.settings.batch.prefill_step, estimate.min_chunk, fits)
    spare_bytes = max(available_bytes - estimate.costs.request_bytes(context, chunk), 0)
    fixed = fixed_lines(estimate, max_context)
    return (
        *(line for line in fixed if line.name != DRAFT),
        *_request_lines(estimate, context, chunk),
        *(line for line in fixed if line.name == DRAFT),  # listed next to the draft's cache
        *_elastic_lines(estimate, context, chunk, spare_bytes),
        *media,
    )


def _request_lines(estimate: MemoryEstimate, context: int, chunk: int) -> list[Line]:
    """Return lines for one request's KV cache, recurrent state and activations."""
    model_spec = estimate.model_spec
    source = "rough formula" if model_spec.unsupported_reason else "mlx-lm's cache classes"
    head_caches = model_spec.draft_head.caches if model_spec.draft_head else ()
    lines = []
    for kind, name in CACHE_LINES.items():
        if caches := [cache for cache in model_spec.caches if cache.kind == kind]:
            basis = f"{source}: {' + '.join(map(_describe_cache, caches))}"
            if num_layers := sum(cache.layers for cache in head_caches if cache.kind == kind):
                basis += f"; {num_layers} of them for the draft head"
            lines.append(Line(name, sum(cache.bytes(context, chunk) for cache in caches), basis))
    basis = f"estimate for a last chunk of {min(chunk, context):,} tokens; measured at start-up"
    if model_spec.pooling:
        basis = f"estimate for steps of {max(chunk, context):,} tokens; measured at start-up"
    text_bytes = estimate.costs.text_only.working_bytes(context, chunk)
    lines.append(Line(ACTIVATIONS, text_bytes, basis))
    if vision := model_spec.vision:
        encoding_bytes = estimate.costs.encoding_bytes(vision.max_tokens)
        basis = (
            f"what {format_size(encoding_bytes)} adds to the line above, whose memory it reuses; "
            f"estimate for an image of {vision.max_pixels:,} pixels and {vision.max_tokens:,} "
            f"tokens (media.max_pixels); the largest that fits has {estimate.largest_image():,} "
            "pixels"
        )
        excess_bytes = estimate.costs.working_bytes(context, chunk) - text_bytes
        lines.append(Line(VISION_ACTIVATIONS, excess_bytes, basis))
    return lines


def _elastic_lines(
    estimate: MemoryEstimate, context: int, chunk: int, spare_bytes: int
) -> list[Line]:
    """Divide `spare_bytes` among the uses that shrink when requests need the memory.

    Each use takes up to its limit, in order of priority.
    """
    settings = estimate.settings
    uses = []  # (name, limit in bytes, where the limit comes from)
    if estimate.draft:
        draft_bytes = estimate.draft.model_spec.cache_bytes(context, chunk)
        uses.append(("draft cache", draft_bytes, "one sequence"))
    uses.append((BUFFER_CACHE, settings.allocator.cache_limit or 0, "allocator.cache_limit"))
    if padding_bytes := _padding_bytes(estimate, context, chunk):
        uses.append((PADDING, padding_bytes, f"{PADDING_SHARE:.0%} of the KV, and a page a row"))
    if not estimate.model_spec.pooling:
        uses.append((PROMPT_CACHE, settings.prompt_cache.limit or 0, "prompt_cache.limit"))
    lines = []
    for name, limit_bytes, source in uses:
        charged_bytes = min(limit_bytes, spare_bytes)
        spare_bytes -= charged_bytes
        basis = f"up to {format_size(limit_bytes)} ({source}); gives way to requests"
        lines.append(Line(name, charged_bytes, basis))
    return lines


def _padding_bytes(estimate: MemoryEstimate, context: int, chunk: int) -> int:
    """Return the size of the spare blocks that the portable backend reserves for one sequence."""
    return sum(
        pool.block_bytes * pool.num_spare_blocks(group.most_pages(context, chunk), 1)
        for group, pool in estimate.costs.padded.items()
    )


def _describe_cache(cache: KVCacheSpec) -> str:
    text = f"{cache.layers} layers x {cache.layer_bytes:,} B"
    if cache.is_kv:
        text += " a token"
    if cache.window:
        text += f", window {cache.window:,}"
        if cache.pool.paged:
            text += f", held in pages of {PAGE_TOKENS}"
    if cache.bits:
        text += f", {cache.bits}-bit"
    return text
