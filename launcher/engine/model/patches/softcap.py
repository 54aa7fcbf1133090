"""Let Gemma 2's attention, which soft-caps its scores with a tanh, run on an `AttentionView`.

mlx-lm spells this attention out, so there is no call to intercept. `_attend` is a copy of its code.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gemma2 import Attention as CappedAttention

from launcher.engine.model.cache_adapters import AttentionView
from launcher.engine.model.patching import child_modules, patch


def route(block: nn.Module) -> dict[str, Any] | None:
    """Patch the block's soft-capped attention, and return what its cache's spec gains, or None."""
    for module in child_modules(block):
        if isinstance(module, CappedAttention):
            patch(module, _attend)
            return {"view": "attention", "soft_cap": float(module.attn_logit_softcapping)}
    return None


def _attend(
    call: Callable[..., mx.array], module: Any, x: mx.array, mask: Any = None, cache: Any = None
) -> mx.array:
    if not isinstance(cache, AttentionView):
        return call(module, x, mask, cache)
    q, k, v = (
        project(x).reshape(*x.shape[:2], -1, module.head_dim).swapaxes(1, 2)
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    q, k = (module.rope(heads, offset=cache.offset) for heads in (q, k))
    output = cache.attend(cache.write(k, v), q, module.scale, mask, None)
    return module.o_proj(output.swapaxes(1, 2).flatten(2))
