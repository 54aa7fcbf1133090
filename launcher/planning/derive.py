"""The settings that follow from the machine, the model and the budget."""

from collections.abc import Callable, Sequence

from launcher.errors import Problem, SettingsError
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import MAX_GUESSES, ModelSpec
from launcher.planning.budget import Budget
from launcher.planning.memory_estimate import MemoryEstimate, default_max_body, largest_chunk
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import UNGUARDED
from launcher.settings.sizes import KIB, format_size

OPENBLAS_FIX = (
    "Install it (Debian and Ubuntu: apt install libopenblas0) for several times the speed."
)
ROUGH = "Its figures are a rough estimate, and it cannot be served."
FLOAT32_CONTEXT = 2048  # float32 is chosen only if it leaves room for a request this long
VOCABULARY_PADDING = 1024  # sizes of one tokenizer's models differ by less than this

_CACHE_LIMITS = ("allocator.cache_limit", "prompt_cache.limit")
_BUFFERS_OF_BUDGET, _BUFFERS_OF_SPARE = 20, 8  # the buffer cache takes at most these parts
_GRAPH_SETTINGS = ("cuda.graph_cache_size", "mlx.max_mb_per_buffer")  # only graphs read these
_FAST_PATH_NEEDS = (
    ("fast.compiled_decode", "fast.paged_attention"),
    ("fast.fused_blocks", "fast.compiled_decode"),
    ("fast.fused_blocks", "fast.linear_kernels"),
)


def refuse(merged: ResolvedSettings, key: str, message: str) -> SettingsError:
    return SettingsError(Problem(merged[key].where, key, message))


def for_machine(
    merged: ResolvedSettings, hardware: Hardware, budget: Budget
) -> tuple[ResolvedSettings, list[str]]:
    backend, warnings = hardware.backend, []
    for key, declaration in DECLARATIONS.items():
        backends = declaration.option.backends
        if backends and backend.name not in backends:
            if merged.set_by_user(key):
                warnings.append(f"{merged.name(key)} has no effect on {backend.name}.")
            merged = merged.derive(key, None, f"no effect on {backend.name}")
    if backend.name in DECLARATIONS["memory.wired_limit"].option.backends:
        wired = merged["memory.wired_limit"].value
        if wired is None:
            merged = merged.derive("memory.wired_limit", budget.bytes, "the budget")
        elif wired > hardware.pool_bytes:
            pool = format_size(hardware.pool_bytes)
            message = f"{format_size(wired)} is more than the working set. Use {pool} or less."
            raise refuse(merged, "memory.wired_limit", message)
    for key in () if hardware.runs_kernels else ("fast.linear_kernels", "fast.paged_attention"):
        merged = merged.derive(key, False, "needs compute capability 8.0")
    if merged["fast.openblas"].value and not (hardware.openblas or hardware.simulated):
        merged = merged.derive("fast.openblas", False, "OpenBLAS is not installed")
        warnings.append(f"OpenBLAS is not installed. {OPENBLAS_FIX}")
    if merged["model.name"].value is None:
        merged = merged.derive(
            "model.name", backend.default_model, f"the default on {backend.name}"
        )
    return merged, warnings


def doubtful_values(merged: ResolvedSettings) -> list[str]:
    warnings = [
        f"{merged.name(key)} is only bytes. Did you mean {merged[key].value}GiB?"
        for key, declaration in DECLARATIONS.items()
        if declaration.expects.metavar == "SIZE"
        and merged.set_by_user(key)
        and 0 < merged[key].value < KIB
    ]
    warnings += [
        f"{merged.name(key)} has no effect while cuda.graphs is off. Add --cuda-graphs."
        for key in _GRAPH_SETTINGS
        if merged["cuda.graphs"].value is False and merged[key].value != DECLARATIONS[key].default
    ]
    if merged.settings.server.is_unguarded:
        warnings.append(f"{merged.name('server.host')} {UNGUARDED}")
    return warnings


def choose_dtype(
    merged: ResolvedSettings,
    fit_of: Callable[[ModelSpec], MemoryEstimate],
    shapes: Sequence[ModelSpec],
) -> tuple[ResolvedSettings, ModelSpec]:
    """Choose between the checkpoint's own type and, where it was sized too, float32."""
    own, wide = shapes[0], shapes[-1]
    fit = fit_of(wide)
    context = fit.settings.kv.max_context or min(FLOAT32_CONTEXT, wide.context_limit)
    shape, reason = own, "the checkpoint's type"
    if own.dtype != wide.dtype:
        if own.float_experts and fit.hardware.backend.needs_float32_experts:
            shape, reason = wide, "unquantized experts run only in float32 on this backend"
        elif fit.settings.fast.openblas and not own.quantized:
            if fit.spare_bytes(context) >= held_caches_bytes(merged) and fit.holds(context):
                shape, reason = wide, "OpenBLAS speeds up only float32, and it fits the budget"
            else:
                reason += "; float32 would be faster, but does not fit the budget"
    return merged.derive("model.dtype", shape.dtype, reason), shape


def for_model(
    merged: ResolvedSettings, shape: ModelSpec, draft: ModelSpec | None
) -> tuple[ResolvedSettings, list[str]]:
    settings, warnings = merged.settings, []
    if shape.unsupported_reason:
        warnings.append(f"{shape.unsupported_reason} {ROUGH}")
    elif not shape.batches:
        reason = f"{shape.model_type} keeps a cache that cannot batch"
        merged = merged.derive("batch.parallel", 1, reason)
        merged = merged.derive("model.lookup_tokens", 0, reason)
        warnings.append(f"{reason}, so requests run one at a time.")
    if (settings.kv.max_context or 0) > shape.context_limit:
        message = (
            f"{settings.kv.max_context} is more than the model's {shape.context_limit} tokens."
        )
        raise refuse(merged, "kv.max_context", f"{message} Use that or less.")
    if settings.kv.bits and not any(group.bits for group in shape.caches):
        warnings.append(
            f"{merged.name('kv.bits')} has no effect: no layer here can quantize its KV."
        )
        merged = merged.derive("kv.bits", None, "no layer supports it")
    if settings.kv.max_size and not any(g.window == settings.kv.max_size for g in shape.caches):
        warnings.append(f"{merged.name('kv.max_size')} has no effect on this model's layers.")
        merged = merged.derive("kv.max_size", None, "no layer supports it")
    if settings.fast.paged_attention and not any(group.has_kernel for group in shape.caches):
        reason = "needs a 16-bit model with plain attention or recurrent layers"
        merged = merged.derive("fast.paged_attention", False, reason)
    if settings.fast.linear_kernels and shape.item_bytes != 2:
        merged = merged.derive("fast.linear_kernels", False, "needs a 16-bit model")
    if settings.fast.compiled_decode and not all(group.has_kernel for group in shape.caches):
        merged = merged.derive("fast.compiled_decode", False, "needs a kernel for every layer")
    if settings.fast.compiled_decode and settings.cluster.nodes and not shape.segments:
        merged = merged.derive("fast.compiled_decode", False, "a graph cannot wait for other ranks")
    if settings.fast.overlap and settings.cluster.nodes:
        merged = merged.derive("fast.overlap", False, "cluster.batches takes its place")
    for key in ("model.draft_tokens", "model.lookup_tokens"):
        merged = merged.derive(key, min(merged[key].value, MAX_GUESSES), "the most in one step")
    if draft:
        _check_draft(merged, shape, draft)
    return merged, warnings


def for_batching(merged: ResolvedSettings) -> ResolvedSettings:
    if not merged["batch.enabled"].value:
        merged = merged.derive("batch.parallel", 1, "batch.enabled is off")
    for key, bound in (
        ("batch.max_prefill", "batch.parallel"),
        ("batch.mixed_prefill_step", "batch.prefill_step"),
    ):
        merged = merged.derive(key, min(merged[key].value, merged[bound].value), f"at most {bound}")
    for key, needed in _FAST_PATH_NEEDS:
        if merged[needed].value is False:
            merged = merged.derive(key, False, f"needs {needed}")
    if not merged["prompt_cache.enabled"].value:
        merged = merged.derive("prompt_cache.limit", 0, "prompt_cache.enabled is off")
    return merged


def for_budget(merged: ResolvedSettings, fit: MemoryEstimate) -> ResolvedSettings:
    """Shrink what the user left open until it suits the room beside the weights."""
    max_context = fit.longest_context()
    if not merged.set_by_user("kv.max_context"):
        max_context = fit.longest_chat(fit.costs, fit.room_bytes(max_context), max_context)
    step = merged["batch.prefill_step"].value
    if max_context >= (fit.settings.kv.max_context or fit.short_context):
        room = fit.room_bytes(max_context) - held_caches_bytes(merged)
        if not merged.set_by_user("batch.prefill_step"):

            def leaves_half(chunk: int) -> bool:
                return 2 * fit.costs.request_bytes(min(chunk, max_context), chunk) <= room

            step = largest_chunk(step, fit.min_chunk, leaves_half)
            merged = merged.derive("batch.prefill_step", step, "lowered to suit the budget")
        by_model = max_context == fit.model_spec.context_limit
        limit = "the budget" if fit.within_kv_budget(max_context + 1) else "kv.budget"
        reason = "the model's limit" if by_model else f"the longest that {limit} allows"
        merged = merged.derive("kv.max_context", max_context, reason)
    for key, size in (
        ("server.max_body", default_max_body(max_context)),
        ("server.queue_memory", fit.default_queue_memory),
        ("server.grammar_memory", fit.default_grammar_memory),
    ):
        if merged[key].value is None:
            merged = merged.derive(key, size, DECLARATIONS[key].option.unset)
    room = fit.room_bytes(max_context)
    spare = room - fit.costs.request_bytes(min(step, max_context), step) - held_caches_bytes(merged)
    return for_caches(merged, fit.hardware, fit.budget_bytes, room, spare)


def for_caches(
    merged: ResolvedSettings,
    hardware: Hardware,
    budget_bytes: int,
    room_bytes: int,
    spare_bytes: int,
) -> ResolvedSettings:
    """`room_bytes` is what an idle engine has, and `spare_bytes` what one request leaves."""
    buffers = {
        f"1/{_BUFFERS_OF_BUDGET} of the budget": budget_bytes // _BUFFERS_OF_BUDGET,
        f"1/{_BUFFERS_OF_SPARE} of what the model leaves": spare_bytes // _BUFFERS_OF_SPARE,
        f"the most that helps on {hardware.backend.name}": hardware.backend.cache_cap_bytes,
    }
    prompts = {"all that requests leave idle": room_bytes}
    for key, limits in zip(_CACHE_LIMITS, (buffers, prompts), strict=True):
        if merged.set_by_user(key):
            continue
        if merged[key].value is not None:
            limits = {"": merged[key].value, **limits}
        reason = min(limits, key=limits.__getitem__)
        merged = merged.derive(key, max(limits[reason], 0), reason)
    return merged


def held_caches(merged: ResolvedSettings) -> dict[str, int]:
    """The cache limits that the user set. They are never lowered, so they must fit."""
    return {key: merged[key].value for key in _CACHE_LIMITS if merged.set_by_user(key)}


def held_caches_bytes(merged: ResolvedSettings) -> int:
    return sum(held_caches(merged).values())


def _check_draft(merged: ResolvedSettings, shape: ModelSpec, draft: ModelSpec) -> None:
    if draft.unsupported_reason:
        raise refuse(merged, "model.draft", draft.unsupported_reason)
    for each in (shape, draft):
        if not each.batches and not each.unsupported_reason:
            message = (
                f"speculation takes back rejected tokens, which the cache of "
                f"{each.name} cannot do. Leave the draft model out."
            )
            raise refuse(merged, "model.draft", message)
    if abs(shape.vocab_size - draft.vocab_size) >= VOCABULARY_PADDING:
        message = (
            f"{draft.name} has {draft.vocab_size} tokens and the model has {shape.vocab_size}. "
            "Use a draft model with the same tokenizer."
        )
        raise refuse(merged, "model.draft", message)
