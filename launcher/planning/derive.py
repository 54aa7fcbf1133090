"""Derive the settings that follow from the machine, the model and the budget."""

from collections.abc import Callable, Sequence

from launcher.checkpoint.converted import split_name
from launcher.errors import Problem, SettingsError
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import MAX_DRAFT_TOKENS, ModelSpec
from launcher.planning import cpu_kernels
from launcher.planning.budget import Budget
from launcher.planning.memory_estimate import MemoryEstimate, default_max_body, largest_chunk
from launcher.planning.model_warning import ModelWarning
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.schema import UNGUARDED
from launcher.settings.sizes import KIB, format_size

OPENBLAS_FIX = (
    "Install it (Debian and Ubuntu: apt install libopenblas0) for several times the speed."
)
ONE_BIT_REFUSAL = (
    "MLX cannot read 1-bit weights on CUDA, and the matmul kernels that can are off. Use "
    "--linear-kernels with a 16-bit --dtype, or a release of 2 bits or more."
)
_ROUGH = "The model cannot be served, and its figures are a rough estimate."
FLOAT32_CONTEXT = 2048  # float32 is chosen only if it leaves room for a request this long
VOCABULARY_PADDING = 1024  # models that share a tokenizer differ in vocabulary size by less

_CACHE_LIMITS = ("allocator.cache_limit", "prompt_cache.limit")
_BUDGET_DIVISOR = 20  # the buffer cache takes at most 1/20 of the budget,
_SPARE_DIVISOR = 8  # and at most 1/8 of what one request leaves
_GRAPH_SETTINGS = ("cuda.graph_cache_size", "mlx.max_mb_per_buffer")  # only graphs read these
_FAST_PATH_NEEDS = (  # (a fast path, another that it depends on)
    ("fast.compiled_decode", "fast.paged_attention"),
    ("fast.fused_blocks", "fast.compiled_decode"),
    ("fast.fused_blocks", "fast.linear_kernels"),
    ("fast.fused_sampling", "fast.linear_kernels"),
)


def refuse(resolved: ResolvedSettings, key: str, message: str) -> SettingsError:
    """Return an error about a setting, citing where its value was set."""
    return SettingsError(Problem(resolved[key].where, key, message))


def for_machine(
    resolved: ResolvedSettings, hardware: Hardware, budget: Budget
) -> tuple[ResolvedSettings, list[str]]:
    """Adapt the settings to the backend and the machine. Return them, with warnings."""
    backend = hardware.backend
    warnings = []
    for key, declaration in DECLARATIONS.items():
        backends = declaration.option.backends
        if backends and backend.name not in backends:
            if resolved.set_by_user(key):
                warnings.append(f"{resolved.name(key)} has no effect on {backend.name}.")
            resolved = resolved.derive(key, None, f"no effect on {backend.name}")
    if backend.name in DECLARATIONS["memory.wired_limit"].option.backends:
        wired_bytes = resolved["memory.wired_limit"].value
        if wired_bytes is None:
            resolved = resolved.derive("memory.wired_limit", budget.bytes, "the budget")
        elif wired_bytes > hardware.pool_bytes:
            pool = format_size(hardware.pool_bytes)
            message = (
                f"{format_size(wired_bytes)} is more than the working set. Use {pool} or less."
            )
            raise refuse(resolved, "memory.wired_limit", message)
    if not hardware.runs_kernels:
        for key in ("fast.linear_kernels", "fast.paged_attention"):
            resolved = resolved.derive(key, False, "needs compute capability 8.0")
    if backend.name in DECLARATIONS["fast.cpu_kernels"].option.backends:
        resolved, kernel_warnings = cpu_kernels.for_machine(resolved, hardware, budget.bytes)
        warnings += kernel_warnings
    if resolved["fast.openblas"].value and not (hardware.openblas or hardware.simulated):
        resolved = resolved.derive("fast.openblas", False, "OpenBLAS is not installed")
        if not resolved["fast.cpu_kernels"].value:
            warnings.append(f"OpenBLAS is not installed. {OPENBLAS_FIX}")
    if resolved["model.name"].value is None:
        resolved = resolved.derive(
            "model.name", backend.default_model, f"the default on {backend.name}"
        )
    return for_revision(resolved), warnings


def for_revision(resolved: ResolvedSettings) -> ResolvedSettings:
    """Drop a revision that was written beside another model's name, and refuse one for a folder."""
    revision = resolved["model.revision"]
    if revision.value is None:
        return resolved
    name, *overridden = resolved.history["model.name"]
    same_weights = (None, name.value, split_name(name.value or "")[0])
    for origin in overridden if name.where != revision.where else ():
        is_beside = origin.where == revision.where or origin.layer == revision.layer == "env"
        if is_beside and origin.value not in same_weights:
            return resolved.derive("model.revision", None, f"it is for {origin.value}")
    if name.value and name.value.startswith("/"):
        message = f"{name.value} is a folder, which has no revisions. Leave this out."
        raise refuse(resolved, "model.revision", message)
    return resolved


def doubtful_value_warnings(resolved: ResolvedSettings) -> list[str]:
    """Warn about values that are valid but probably mistakes."""
    warnings = [
        f"{resolved.name(key)} is only bytes. Did you mean {resolved[key].value}GiB?"
        for key, declaration in DECLARATIONS.items()
        if declaration.expects.metavar == "SIZE"
        and resolved.set_by_user(key)
        and 0 < resolved[key].value < KIB
    ]
    warnings += [
        f"{resolved.name(key)} has no effect while cuda.graphs is off. Add --cuda-graphs."
        for key in _GRAPH_SETTINGS
        if resolved["cuda.graphs"].value is False
        and resolved[key].value != DECLARATIONS[key].default
    ]
    if resolved.settings.server.is_unguarded:
        warnings.append(f"{resolved.name('server.host')} {UNGUARDED}")
    return warnings


def choose_dtype(
    resolved: ResolvedSettings,
    estimate_for: Callable[[ModelSpec], MemoryEstimate],
    model_specs: Sequence[ModelSpec],
) -> tuple[ResolvedSettings, ModelSpec]:
    """Choose between the checkpoint's dtype and float32, and return the spec in that dtype.

    `model_specs` has the checkpoint's dtype first, and float32 last if the model was sized in it
    too.
    """
    native = model_specs[0]
    widened = model_specs[-1]
    estimate = estimate_for(widened)
    context = estimate.settings.kv.max_context or min(FLOAT32_CONTEXT, widened.context_limit)
    model_spec = native
    reason = "the checkpoint's type"
    if native.dtype != widened.dtype:
        if native.float_experts and estimate.hardware.backend.needs_float32_experts:
            model_spec = widened
            reason = "unquantized experts run only in float32 on this backend"
        elif estimate.settings.fast.openblas and not native.quantized:
            if estimate.spare_bytes(context) >= user_cache_bytes(resolved) and estimate.holds(
                context
            ):
                model_spec = widened
                reason = "OpenBLAS speeds up only float32, and it fits the budget"
            else:
                reason += "; float32 would be faster, but does not fit the budget"
    return resolved.derive("model.dtype", model_spec.dtype, reason), model_spec


def for_model(
    resolved: ResolvedSettings, model_spec: ModelSpec, draft: ModelSpec | None
) -> tuple[ResolvedSettings, list[str]]:
    """Turn off what the model cannot use, and refuse what cannot work. Also return warnings."""
    settings = resolved.settings
    warnings: list[str] = []
    if model_spec.unsupported_reason:
        warnings.append(ModelWarning(f"{_ROUGH} {model_spec.unsupported_reason}"))
    elif not model_spec.batches:
        reason = f"{model_spec.model_type} keeps a cache that cannot batch"
        resolved = resolved.derive("batch.parallel", 1, reason)
        resolved = resolved.derive("model.lookup_tokens", 0, reason)
        warnings.append(f"{reason}, so requests run one at a time.")
    if (settings.kv.max_context or 0) > model_spec.context_limit:
        limit = model_spec.context_limit
        message = f"{settings.kv.max_context} is more than the model's {limit} tokens."
        raise refuse(resolved, "kv.max_context", f"{message} Use that or less.")
    if settings.kv.bits and not any(cache.bits for cache in model_spec.caches):
        warnings.append(
            f"{resolved.name('kv.bits')} has no effect: no layer here can quantize its KV."
        )
        resolved = resolved.derive("kv.bits", None, "no layer supports it")
    if settings.kv.max_size and not any(
        cache.window == settings.kv.max_size for cache in model_spec.caches
    ):
        warnings.append(f"{resolved.name('kv.max_size')} has no effect on this model's layers.")
        resolved = resolved.derive("kv.max_size", None, "no layer supports it")
    if settings.fast.paged_attention and not any(cache.has_kernel for cache in model_spec.caches):
        reason = "needs a 16-bit model with a layer that has a kernel"
        resolved = resolved.derive("fast.paged_attention", False, reason)
    if settings.fast.linear_kernels and model_spec.item_bytes != 2:
        resolved = resolved.derive("fast.linear_kernels", False, "needs a 16-bit model")
    _check_one_bit(resolved, [model_spec, *([draft] if draft else [])])
    if settings.fast.compiled_decode and (reason_not_replayed := _why_not_replayed(model_spec)):
        resolved = resolved.derive("fast.compiled_decode", False, reason_not_replayed)
    if settings.fast.compiled_decode and settings.cluster.nodes and not model_spec.segments:
        resolved = resolved.derive(
            "fast.compiled_decode", False, "a graph cannot wait for other ranks"
        )
    if settings.fast.overlap and settings.cluster.nodes:
        resolved = resolved.derive("fast.overlap", False, "cluster.batches takes its place")
    for key in ("model.draft_tokens", "model.lookup_tokens"):
        resolved = resolved.derive(
            key, min(resolved[key].value, MAX_DRAFT_TOKENS), "the most in one step"
        )
    if draft and not model_spec.unsupported_reason:
        _check_draft(resolved, model_spec, draft)
    return resolved, warnings


def for_batching(resolved: ResolvedSettings) -> ResolvedSettings:
    """Make the batch limits, the fast paths and the prompt cache consistent with each other."""
    if not resolved["batch.enabled"].value:
        resolved = resolved.derive("batch.parallel", 1, "batch.enabled is off")
    for key, bound in (
        ("batch.max_prefill", "batch.parallel"),
        ("batch.mixed_prefill_step", "batch.prefill_step"),
    ):
        resolved = resolved.derive(
            key, min(resolved[key].value, resolved[bound].value), f"at most {bound}"
        )
    for key, needed in _FAST_PATH_NEEDS:
        if resolved[needed].value is False:
            resolved = resolved.derive(key, False, f"needs {needed}")
    if not resolved["prompt_cache.enabled"].value:
        resolved = resolved.derive("prompt_cache.limit", 0, "prompt_cache.enabled is off")
    return resolved


def for_budget(resolved: ResolvedSettings, estimate: MemoryEstimate) -> ResolvedSettings:
    """Choose the context, the prefill step and the server and cache limits that fit the budget.

    Values that the user set are never changed.
    """
    max_context = estimate.longest_context()
    if not resolved.set_by_user("kv.max_context"):
        max_context = estimate.longest_chat(
            estimate.costs, estimate.available_bytes(max_context), max_context
        )
    step = resolved["batch.prefill_step"].value
    text_costs = estimate.costs.text_only  # the step and the caches give way to a picture
    if max_context >= (estimate.settings.kv.max_context or estimate.short_context):
        available_bytes = estimate.available_bytes(max_context) - user_cache_bytes(resolved)
        if not resolved.set_by_user("batch.prefill_step"):

            def takes_at_most_half(chunk: int) -> bool:
                return (
                    2 * text_costs.request_bytes(min(chunk, max_context), chunk) <= available_bytes
                )

            step = largest_chunk(step, estimate.min_chunk, takes_at_most_half)
            resolved = resolved.derive("batch.prefill_step", step, "lowered to suit the budget")
        is_model_limit = max_context == estimate.model_spec.context_limit
        limit = "the budget" if estimate.within_kv_budget(max_context + 1) else "kv.budget"
        reason = "the model's limit" if is_model_limit else f"the longest that {limit} allows"
        resolved = resolved.derive("kv.max_context", max_context, reason)
    for key, size in (
        ("server.max_body", default_max_body(max_context)),
        ("server.queue_memory", estimate.default_queue_memory),
        ("server.grammar_memory", estimate.default_grammar_memory),
    ):
        if resolved[key].value is None:
            resolved = resolved.derive(key, size, DECLARATIONS[key].option.unset)
    available_bytes = estimate.available_bytes(max_context)
    request_bytes = text_costs.request_bytes(min(step, max_context), step)
    spare_bytes = available_bytes - request_bytes - user_cache_bytes(resolved)
    return for_caches(
        resolved, estimate.hardware, estimate.budget_bytes, available_bytes, spare_bytes
    )


def for_caches(
    resolved: ResolvedSettings,
    hardware: Hardware,
    budget_bytes: int,
    available_bytes: int,
    spare_bytes: int,
) -> ResolvedSettings:
    """Set each cache limit that the user left unset to the lowest of its bounds.

    `available_bytes` is the memory that an idle engine has for requests and caches, and
    `spare_bytes` is what one request leaves of that.
    """
    buffer_limits = {
        f"1/{_BUDGET_DIVISOR} of the budget": budget_bytes // _BUDGET_DIVISOR,
        f"1/{_SPARE_DIVISOR} of what the model leaves": spare_bytes // _SPARE_DIVISOR,
        f"the most that helps on {hardware.backend.name}": hardware.backend.cache_cap_bytes,
    }
    prompt_limits = {"all that requests leave idle": available_bytes}
    for key, limits in zip(_CACHE_LIMITS, (buffer_limits, prompt_limits), strict=True):
        if resolved.set_by_user(key):
            continue
        if resolved[key].value is not None:
            limits = {"": resolved[key].value, **limits}
        reason = min(limits, key=limits.__getitem__)
        resolved = resolved.derive(key, max(limits[reason], 0), reason)
    return resolved


def user_cache_limits(resolved: ResolvedSettings) -> dict[str, int]:
    """Return the cache limits that the user set. They are never lowered, so they must fit."""
    return {key: resolved[key].value for key in _CACHE_LIMITS if resolved.set_by_user(key)}


def user_cache_bytes(resolved: ResolvedSettings) -> int:
    return sum(user_cache_limits(resolved).values())


def _why_not_replayed(model_spec: ModelSpec) -> str | None:
    """Return why none of a model's decode step can be replayed, or None if some of it can."""
    if not any(cache.has_kernel for cache in model_spec.caches):
        return "needs a layer that has a kernel"
    reasons = (path.reason for path in model_spec.slow_paths if path.lacks == "replayed step")
    return next(reasons, None)


def _check_one_bit(resolved: ResolvedSettings, model_specs: Sequence[ModelSpec]) -> None:
    """Raise if MLX's CUDA kernels would get 1-bit weights. The engine checks each layer too."""
    key = "fast.linear_kernels"  # None on other backends
    if resolved[key].value is False and any(spec.quantization == "1-bit" for spec in model_specs):
        raise refuse(resolved, key, ONE_BIT_REFUSAL)


def _check_draft(resolved: ResolvedSettings, model_spec: ModelSpec, draft: ModelSpec) -> None:
    """Raise unless the draft model can speculate for this model."""
    if draft.unsupported_reason:
        raise refuse(resolved, "model.draft", draft.unsupported_reason)
    for checked in (model_spec, draft):
        if not checked.batches:
            message = (
                f"speculation takes back rejected tokens, which the cache of "
                f"{checked.name} cannot do. Leave the draft model out."
            )
            raise refuse(resolved, "model.draft", message)
    if abs(model_spec.vocab_size - draft.vocab_size) >= VOCABULARY_PADDING:
        message = (
            f"{draft.name} has {draft.vocab_size} tokens and the model has "
            f"{model_spec.vocab_size}. Use a draft model with the same tokenizer."
        )
        raise refuse(resolved, "model.draft", message)
