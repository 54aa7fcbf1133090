"""Let multi-head latent attention (MLA) run on a `LatentView`, with no copy of mlx-lm's code.

mlx-lm's MLA caches one latent vector and one rotary key for each token. On packed tokens it takes
its decoding path, which absorbs the up-projections into the queries and the output:

    latent, rope_keys = cache.update_and_fetch(latent, rope_keys)
    bias = (rope_queries * scale) @ rope_keys.swapaxes(-1, -2)
    output = scaled_dot_product_attention(embed_q(queries), latent, latent, scale, mask=bias)

The view hands out stand-ins for `latent` and `rope_keys`, so all of that arrives in one call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.cache_adapters import CacheView, CausalMaskSpec, KVHandle
from launcher.engine.model.mlx_lm_compat import MultiLinear, QuantizedMultiLinear
from launcher.engine.model.patching import child_modules, patch, patched


@dataclass(frozen=True, eq=False)
class _RopeScores:
    """Stands in for the product of these queries with the rotary keys."""

    queries: mx.array


class _RopeKeys(mx.array):
    """Stands in for the rotary keys. Python lets only a subclass take over an array's `@`."""

    def swapaxes(self, *_: Any, **__: Any) -> "_RopeKeys":
        return self

    def __rmatmul__(self, queries: mx.array) -> _RopeScores:
        return _RopeScores(queries)


class LatentView(CacheView, ABC):
    """The cache of an MLA layer whose attention the store runs. The pass must be packed."""

    def update_and_fetch(self, latent: mx.array, rope_keys: mx.array) -> tuple[KVHandle, mx.array]:
        written = self.write(latent, rope_keys)

        def attend(queries: mx.array, scale: float, bias: Any, sinks: mx.array | None) -> mx.array:
            if not isinstance(bias, _RopeScores) or sinks is not None:
                raise TypeError("the attention's only bias must be its rotary scores")
            return self.attend(written, queries, bias.queries, scale)

        return KVHandle(attend), _RopeKeys(0)

    def expand_with(self, embed_q: nn.Module, unembed_out: nn.Module, x: mx.array) -> bool:
        """Offer the layer's up-projections, and return whether `attend` will apply them itself.

        Its queries and its result then have the sizes of a head. `x` is the layer's input.
        """
        return False

    @abstractmethod
    def write(self, latent: mx.array, rope_keys: mx.array) -> Any:
        """Store this pass's tokens, each `[tokens, 1, 1, size]`. The result goes to `attend`."""

    @abstractmethod
    def attend(
        self, written: Any, queries: mx.array, rope_queries: mx.array, scale: float
    ) -> mx.array:
        """Attend causally to each sequence's latent vectors, which are the values too.

        A score is `scale * queries . latent + rope_queries . rope_keys`. The queries and the result
        are `[tokens, heads, 1, size]`.
        """


def is_mla(module: nn.Module) -> bool:
    """Return whether a module has MLA's per-head projections somewhere inside it."""
    return any(isinstance(part, MultiLinear | QuantizedMultiLinear) for part in module.modules())


def route(block: nn.Module) -> dict[str, Any] | None:
    """Patch the block's MLA, and return what its caches' specs gain, or None if it has none."""
    modules = list(filter(is_mla, child_modules(block)))
    for module in modules:
        patch(module, _with_view)
    return {"view": "mla"} if modules else None


def _with_view(
    call: Callable[..., Any], mla: nn.Module, x: mx.array, *args: Any, **kwargs: Any
) -> Any:
    """Call MLA without what a `LatentView` applies itself: the mask, and perhaps up-projections."""
    views = [argument for argument in [*args, *kwargs.values()] if isinstance(argument, LatentView)]
    if not views:
        return call(mla, x, *args, **kwargs)

    def unmasked(argument: Any) -> Any:
        return None if isinstance(argument, CausalMaskSpec) and not argument.window else argument

    kwargs = {name: unmasked(value) for name, value in kwargs.items()}
    expands = "embed_q" in mla and views[0].expand_with(mla.embed_q, mla.unembed_out, x)
    with patched([mla.embed_q, mla.unembed_out] if expands else [], _unchanged):
        return call(mla, x, *map(unmasked, args), **kwargs)


def _unchanged(_call: Callable[..., mx.array], _layer: nn.Module, x: mx.array) -> mx.array:
    return x
