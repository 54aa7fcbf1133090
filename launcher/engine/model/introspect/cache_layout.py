"""Infer how a model uses its caches, by running it lazily on stand-ins. Nothing is computed.

There is no table of model families. Each layer is offered the fastest kind of cache, and is moved
to a slower kind if the model's code raises. The error is kept as the reason.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.engine.model import cache_adapters, caches
from launcher.engine.model.cache_specs import (
    CacheLayout,
    Heads,
    LayerCacheSpec,
    Quantization,
    Recurrence,
)
from launcher.engine.model.eager_layers import around_block_parts, can_defer
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.introspect.dry_run_caches import (
    DryRunAttentionView,
    DryRunLatentView,
    DryRunRecurrentView,
    as_single_batch,
    latent_batch,
    prepend_zeros,
)
from launcher.engine.model.introspect.state_sizes import fix_state_sizes
from launcher.engine.model.mlx_lm_compat import (
    ArraysCache,
    KVCache,
    RotatingKVCache,
    make_prompt_cache,
)
from launcher.engine.model.patches.block_sparse import fix_block_sparse_attention
from launcher.engine.model.patches.mla import is_mla
from launcher.engine.model.patches.registry import ATTENTION_PATCHES
from launcher.engine.model.patches.ssm import route_recurrence
from launcher.engine.model.patching import child_modules, patch, patched
from launcher.memory.model_spec import FULL_ATTENTION, KVCacheGroup

SINK_TOKENS = 4  # attention collapses when the first tokens leave its window

_CONTEXT_LEN = 2
_SINGLE_PREFILL = ForwardBatch([_CONTEXT_LEN], [3], packed=False)
_PACKED_PREFILL = ForwardBatch([_CONTEXT_LEN] * 3, [3, 1, 2], packed=True)
_DECODE = ForwardBatch([_CONTEXT_LEN] * 2, [1, 1], packed=True)
# No model has seven heads, so the batch axis cannot be mistaken for the axis of heads.
_WIDE_DECODE = ForwardBatch([_CONTEXT_LEN] * 7, [1] * 7, packed=True)


def infer_cache_layout(
    model: nn.Module, kv_bits: int | None, max_kv_size: int | None
) -> CacheLayout:
    """Classify each of the model's caches, and patch the model so that it can run on batches."""
    cache_adapters.route_attention(model)
    fix_block_sparse_attention(model)
    blanks = make_prompt_cache(model)
    has_fixed_state = fix_state_sizes(model, blanks)
    dry_run = _DryRun(model, blanks)
    if not has_fixed_state:
        return _unbatched(blanks, "its recurrent state grows with the sequence")
    for layer in dry_run.layers:
        if layer.kind == "opaque":
            return _unbatched(blanks, layer.fallback_reason)
    if error := dry_run.find_latent_layers():
        return _unbatched(blanks, f"its code fails on a batch ({error})")
    dry_run.find_batchable_layers()
    packing_error = dry_run.try_packed()
    if not packing_error:
        dry_run.find_recurrences()
        dry_run.find_attention_patches()
    layers = [
        _with_kv_options(_with_whole_window(layer), kv_bits, max_kv_size)
        for layer in dry_run.layers
    ]
    reason = f"its code fails on packed prompts ({packing_error})" if packing_error else None
    return CacheLayout(blanks, layers, batches=True, packs=not reason, fallback_reason=reason)


def signature(block: nn.Module) -> tuple[Any, ...]:
    """Return the names and shapes of a block's parameters, which identify its type of block."""
    return tuple((name, array.shape) for name, array in tree_flatten(block.parameters()))


def _unbatched(blanks: list[Any], reason: str | None) -> CacheLayout:
    """Return the layout of a model that runs one sequence at a time, on mlx-lm's own caches."""
    layers = [LayerCacheSpec("opaque", blank=blank) for blank in caches.flatten(blanks)]
    return CacheLayout(blanks, layers, batches=False, packs=False, fallback_reason=reason)


class _DryRun:
    """Runs a model lazily on stand-in caches, and records what it learns in `layers`.

    A block is one of `model.layers`. An index counts the model's caches, in flattened order.
    """

    def __init__(self, model: nn.Module, blanks: list[Any]) -> None:
        self._model = model
        self._blanks = blanks
        self._filled = list(caches.flatten(copy.deepcopy(blanks)))  # after `_CONTEXT_LEN` tokens
        self._cache_indices: dict[int, list[int]] = {}  # of each block, by the block's id
        self._running_block: nn.Module | None = None
        self._patched_blocks: set[int] = set()
        with patched(model.layers, self._record_caches):
            model_caches = caches.rebuild(blanks, iter(self._filled))
            model(mx.zeros((1, _CONTEXT_LEN), mx.int32), cache=model_caches)
        self.layers = list(map(_describe, caches.flatten(blanks), self._filled))
        self._run_per_sequence(self._indices_of("recurrent"))

    def find_latent_layers(self) -> str | None:
        """Mark as latent each type of block that fails on an `AttentionView`, until the model runs.

        Return the error if the model still fails when no plain attention layer is left.
        """
        while error := self.error_in(_DECODE) or self.error_in(_SINGLE_PREFILL):
            blocks = self._model.layers
            if self._running_block is not None:
                failed = signature(self._running_block)
                blocks = [block for block in blocks if signature(block) == failed]
            suspects = {i for block in blocks for i in self._cache_indices.get(id(block), ())}
            plain = self._indices_of("attention")
            latent = (suspects & plain) or plain
            if not latent:
                return error
            reason = f"its attention does not work on paged KV ({error})"
            self._update(latent, kind="latent", fallback_reason=reason)
            self._run_per_sequence(latent)
        return None

    def find_batchable_layers(self) -> None:
        """Mark the latent and recurrent layers that can decode any subset of a batch at once.

        Among latent layers only MLA qualifies: other layers may treat a key's index as its
        position, which padding breaks.
        """
        latent = {i for i in self._indices_of("latent") if self.layers[i].pool == FULL_ATTENTION}
        blocks = self._blocks_of(latent)
        if blocks and all(map(is_mla, blocks)):
            error = self._try_batched({index: latent_batch(_WIDE_DECODE) for index in latent})
            reason = f"its latent attention fails on a batch ({error})" if error else None
            self._update(latent, fallback_reason=reason)
        if recurrent := self._indices_of("recurrent"):
            self._try_batched({index: self._stand_in(index, _WIDE_DECODE) for index in recurrent})

    def try_packed(self) -> str | None:
        """Run a packed prefill, and return any error. If there is none, set `can_defer`.

        A module with several caches qualifies only if they are all latent, and so have no kernel.
        """
        stand_ins = {i: self._stand_in(i, _PACKED_PREFILL) for i in range(len(self.layers))}
        index_of = {id(cache): index for index, cache in stand_ins.items()}
        latent = self._indices_of("latent")
        verdicts: dict[int, bool] = {}

        def observe(call: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
            output = call(module, *args, **kwargs)
            arguments = list(caches.flatten([*args, *kwargs.values()]))
            indices = {index_of[id(argument)] for argument in arguments if id(argument) in index_of}
            others = [argument for argument in arguments if id(argument) not in index_of]
            for index in indices:
                verdicts[index] = (
                    verdicts.get(index, True)
                    and (len(indices) == 1 or indices <= latent)
                    and can_defer(others, output, sum(_PACKED_PREFILL.query_lens))
                )
            return output

        with around_block_parts(self._model.layers, observe):
            error = self.error_in(_PACKED_PREFILL, stand_ins)
        if not error:
            self._update([index for index, verdict in verdicts.items() if verdict], can_defer=True)
        return error

    def find_recurrences(self) -> None:
        """Set `recurrence` on the recurrent layers whose mixing over time a store can take over.

        The recurrence is guessed from the shapes of the state, and confirmed by a dry run.
        """
        guesses = {
            index: guess
            for index in self._indices_of("recurrent")
            if (guess := _guess_recurrence(self._filled[index]))
        }
        for block in self._blocks_of(set(guesses)):
            for child in child_modules(block):
                if any(isinstance(module, nn.Conv1d) for module in child.modules()):
                    route_recurrence(child)
        for guess in set(guesses.values()):
            indices = [index for index in guesses if guesses[index] == guess]
            views = {index: DryRunRecurrentView(_PACKED_PREFILL, guess) for index in indices}
            if error := self.error_in(_PACKED_PREFILL, views):
                self._update(indices, fallback_reason=error)
            elif not all(view.is_complete for view in views.values()):
                self._update(indices, fallback_reason="it calls no known convolution or scan")
            else:
                for index, view in views.items():
                    self._update([index], recurrence=view.recurrence)

    def find_attention_patches(self) -> None:
        """Offer the latent layers to each patch, and set `view` on those that then run on one."""
        latent = self._indices_of("latent")
        for route in ATTENTION_PATCHES:
            changes = {
                index: gained
                for block in self._blocks_of(latent)
                if (gained := route(block))
                for index in latent.intersection(self._cache_indices[id(block)])
            }
            views = {
                index: DryRunLatentView(_PACKED_PREFILL)
                if gained["view"] == "mla"
                else DryRunAttentionView(_PACKED_PREFILL, self.layers, index)
                for index, gained in changes.items()
            }
            if views and not self.error_in(_PACKED_PREFILL, views):
                for index, gained in changes.items():
                    self._update([index], **gained)

    def error_in(
        self, forward_batch: ForwardBatch, overrides: Mapping[int, Any] | None = None
    ) -> str | None:
        """Run the model on this batch, and return what went wrong, or None.

        `overrides` gives, by index, the caches to use in place of the usual stand-ins.
        """
        tokens = forward_batch.shaped(mx.zeros(sum(forward_batch.query_lens), mx.int32))
        stand_ins = (
            (overrides or {}).get(index) or self._stand_in(index, forward_batch)
            for index in range(len(self.layers))
        )
        self._running_block = None
        try:
            with patched(self._model.layers, self._record_running_block):
                logits = self._model(tokens, cache=caches.rebuild(self._blanks, stand_ins))
        except Exception as error:  # the model's own code may raise anything at a stand-in
            first_sentence = str(error).partition("\n")[0].partition(". ")[0]
            return f"{type(error).__name__}: {first_sentence[:120].rstrip('.')}"
        if logits.shape[:2] != tokens.shape:
            return f"tokens of shape {tokens.shape} gave logits of shape {logits.shape}"
        return None

    def _try_batched(self, batched_caches: Mapping[int, Any]) -> str | None:
        """Set `takes_batches` on these layers if they decode on these caches. Return any error."""
        views = {i: as_single_batch(_WIDE_DECODE, cache) for i, cache in batched_caches.items()}
        error = self.error_in(_WIDE_DECODE, views)
        if not error:
            self._update(batched_caches, takes_batches=True)
        return error

    def _stand_in(self, index: int, forward_batch: ForwardBatch) -> Any:
        """Make a cache that behaves like the one that a store would give this layer."""
        layer = self.layers[index]
        if layer.kind == "attention":
            return DryRunAttentionView(forward_batch, self.layers, index)
        if layer.kind == "latent":
            append = partial(prepend_zeros, _CONTEXT_LEN - layer.pool.first_visible(_CONTEXT_LEN))
            seq_caches = [
                cache_adapters.LatentCache(layer.pool, context_len, append)
                for context_len in forward_batch.context_lens
            ]
            return cache_adapters.SequenceViews(forward_batch, seq_caches)
        states = [copy.deepcopy(self._filled[index]) for _ in forward_batch.query_lens]
        if forward_batch.packed and not forward_batch.decodes:
            return cache_adapters.SequenceViews(forward_batch, states)
        return caches.stack(states)

    def _run_per_sequence(self, indices: set[int]) -> None:
        """Patch the blocks that use these caches, so that they accept `SequenceViews`."""
        for block in self._blocks_of(indices):
            if id(block) not in self._patched_blocks:
                self._patched_blocks.add(id(block))
                for child in filter(callable, child_modules(block)):
                    patch(child, cache_adapters.per_sequence)

    def _update(self, indices: Iterable[int], **changes: Any) -> None:
        for index in indices:
            self.layers[index] = replace(self.layers[index], **changes)

    def _indices_of(self, kind: str) -> set[int]:
        return {index for index, layer in enumerate(self.layers) if layer.kind == kind}

    def _blocks_of(self, indices: set[int]) -> list[nn.Module]:
        return [
            block
            for block in self._model.layers
            if indices.intersection(self._cache_indices.get(id(block), ()))
        ]

    def _record_caches(
        self, call: Callable[..., Any], block: Any, *args: Any, **kwargs: Any
    ) -> Any:
        argument_ids = {id(argument) for argument in caches.flatten([*args, *kwargs.values()])}
        indices = [index for index, cache in enumerate(self._filled) if id(cache) in argument_ids]
        self._cache_indices.setdefault(id(block), []).extend(indices)
        return call(block, *args, **kwargs)

    def _record_running_block(
        self, call: Callable[..., Any], block: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a block. If the block raises, `_running_block` still names it afterwards."""
        self._running_block = block
        output = call(block, *args, **kwargs)
        self._running_block = None
        return output


def _describe(blank: Any, filled: Any) -> LayerCacheSpec:
    """Make a first spec of a cache, from its class and its contents after `_CONTEXT_LEN` tokens."""
    if type(blank) is ArraysCache:
        return LayerCacheSpec("recurrent", blank=blank)
    slides = type(blank) is RotatingKVCache and not blank.keep
    if not slides and type(blank) is not KVCache:
        reason = f"its {type(blank).__name__} cannot be stored in pages"
        return LayerCacheSpec("opaque", fallback_reason=reason)
    pool = KVCacheGroup(window=blank.max_size) if slides else FULL_ATTENTION
    if filled.keys is None:
        return LayerCacheSpec("attention", pool, fallback_reason="the model never writes to it")
    if filled.offset != _CONTEXT_LEN:
        reason = "its cache does not hold one entry for each token"
        return LayerCacheSpec("opaque", fallback_reason=reason)
    return LayerCacheSpec("attention", pool, _heads_of(filled.keys), _heads_of(filled.values))


def _heads_of(array: mx.array) -> Heads:
    return Heads(array.shape[1], array.shape[3], array.dtype)


def _guess_recurrence(filled: Any) -> Recurrence | None:
    """Recognise a state that is a convolution's history, alone or with a matrix for each head."""
    history, *rest = filled.cache
    if history is None or history.ndim != 3:
        return None
    convolution = Recurrence(history.shape[1] + 1, history.shape[2], history.dtype)
    match rest:
        case []:
            return convolution
        case [mx.array(ndim=4, dtype=mx.float32, shape=shape)]:
            return convolution._replace(matrices=shape[1:])
    return None


def _with_whole_window(layer: LayerCacheSpec) -> LayerCacheSpec:
    """Widen the cache's window to that of the model's mask, if the cache is too short.

    plamo3's cache is one token short, so in mlx-lm its output depends on the prefill chunk size.
    """
    if layer.mask_window and 0 < layer.pool.window < layer.mask_window:
        return replace(layer, pool=KVCacheGroup(window=layer.mask_window), mask_window=None)
    return layer


def _with_kv_options(
    layer: LayerCacheSpec, bits: int | None, max_size: int | None
) -> LayerCacheSpec:
    """Apply kv.max_size or kv.bits to a layer. Only plain full attention supports them."""
    if layer.kind != "attention" or layer.pool != FULL_ATTENTION or not layer.keys.number:
        return layer
    if max_size and not layer.mask_window:
        return replace(layer, pool=KVCacheGroup(window=max_size, keep=SINK_TOKENS))
    group_sizes = [
        size for size in (64, 32) if layer.keys.size % size == layer.values.size % size == 0
    ]
    if bits and group_sizes and not layer.has_sinks:
        return replace(layer, quantization=Quantization(group_sizes[0], bits))
    return layer
