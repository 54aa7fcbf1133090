"""Find the weights that decoding one token reads, from which its speed is estimated."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from launcher.engine.model.mlx_lm_compat import (
    QuantizedSwitchLinear,
    SwitchLinear,
    make_prompt_cache,
)
from launcher.engine.model.patching import leaf_modules, patched
from launcher.engine.model.weights import parameter_bytes

_NUM_TOKENS = 2  # as in the other lazy runs that size a model
_EXPERTS = (SwitchLinear, QuantizedSwitchLinear)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)


def active_bytes(model: nn.Module) -> int:
    """Run a lazy model, and return the size of the weights that one token reads.

    That leaves out the experts that the router did not pick, and each embedding table that is only
    looked up. A tied embedding is read whole, as the output matrix.
    """
    leaves = leaf_modules(model)
    experts = [leaf for leaf in leaves if isinstance(leaf, _EXPERTS)]
    embeddings = [leaf for leaf in leaves if isinstance(leaf, _EMBEDDINGS)]
    unread_bytes = {id(embedding): parameter_bytes(embedding) for embedding in embeddings}

    def route(
        call: Callable[..., Any], module: Any, x: mx.array, indices: mx.array, **options: Any
    ) -> Any:
        num_idle = max(module.num_experts - indices.size // _NUM_TOKENS, 0)
        unread_bytes[id(module)] = parameter_bytes(module) * num_idle // module.num_experts
        return call(module, x, indices, **options)

    def project(call: Callable[..., Any], embedding: nn.Module, hidden: mx.array) -> Any:
        unread_bytes[id(embedding)] = 0
        return call(embedding, hidden)

    with patched(experts, route), patched(embeddings, project, "as_linear"):
        model(mx.zeros((1, _NUM_TOKENS), mx.int32), cache=make_prompt_cache(model))
    return parameter_bytes(model) - sum(unread_bytes.values())


def count_expert_layers(model: nn.Module) -> int:
    return sum(
        any(isinstance(leaf, _EXPERTS) for leaf in leaf_modules(layer)) for layer in model.layers
    )
