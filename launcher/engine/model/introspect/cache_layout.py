"""Finding out how a model uses its caches, by running it lazily. Nothing is computed."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear

from launcher.engine.model import cache_adapters, caches
from launcher.engine.model.cache_specs import (
    CacheLayout,
    Heads,
    LayerCacheSpec,
    Quantization,
    Recurrence,
)
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.introspect.dry_run_caches import (
    DryRunAttentionView,
    DryRunRecurrentView,
    after_zeros,
    latent_batch,
    one_batch,
)
from launcher.engine.model.introspect.state_sizes import fix_state_sizes
from launcher.engine.model.patches.block_sparse import fix_block_sparse_attention
from launcher.engine.model.patches.softcap import route_capped_attention
from launcher.engine.model.patches.ssm import route_recurrence
from launcher.engine.model.patching import child_modules, patch, patched
from launcher.memory.model_spec import FULL_ATTENTION, KVCacheGroup

SINK_TOKENS = 4  # attention collapses when the first tokens leave its window

_PAST = 2
_PROMPT = ForwardBatch([_PAST], [3], packed=False)
_DECODE = ForwardBatch([_PAST] * 2, [1, 1], packed=True)
_BATCH = ForwardBatch(
    [_PAST] * 7, [1] * 7, packed=True
)  # no model has seven heads to be mistaken for it
_PROMPTS = ForwardBatch([_PAST] * 3, [3, 1, 2], packed=True)


def infer_cache_layout(
    model: nn.Module, kv_bits: int | None, max_kv_size: int | None
) -> CacheLayout:
    """Classify each cache, and hook the model up for the way in which it batches."""
    cache_adapters.route_attention(model)
    fix_block_sparse_attention(model)
    blanks = stock.make_prompt_cache(model)
    stacks, trial = fix_state_sizes(model, blanks), _DryRun(model, blanks)
    known = stacks and all(layer.kind != "opaque" for layer in trial.layers)
    if not (known and trial.settle_kinds()):
        layers = [LayerCacheSpec("opaque", blank=blank) for blank in caches.flatten(blanks)]
        return CacheLayout(blanks, layers, batches=False, packs=False)
    trial.settle_batches()
    packs = trial.passes(_PROMPTS)
    if packs:
        trial.settle_recurrences()
    trial.note_soft_caps()
    layers = [
        _with_kv_options(_with_whole_window(layer), kv_bits, max_kv_size) for layer in trial.layers
    ]
    return CacheLayout(blanks, layers, batches=True, packs=packs)


def signature(block: nn.Module) -> tuple[Any, ...]:
    """Equal for blocks of the same make."""
    return tuple((name, array.shape) for name, array in tree_flatten(block.parameters()))


class _DryRun:
    def __init__(self, model: nn.Module, blanks: list[Any]) -> None:
        self._model, self._blanks = model, blanks
        self._filled = list(caches.flatten(copy.deepcopy(blanks)))
        self._given: dict[int, list[int]] = {}  # the caches that each of the model's blocks takes
        self._block: nn.Module | None = None  # the one that is running
        self._hooked: set[int] = set()
        with patched(model.layers, self._note_caches):
            shown = caches.rebuild(blanks, iter(self._filled))
            model(mx.zeros((1, _PAST), mx.int32), cache=shown)
        self.layers = list(map(_describe, caches.flatten(blanks), self._filled))
        self._hook({i for i, layer in enumerate(self.layers) if layer.kind == "recurrent"})

    def settle_kinds(self) -> bool:
        """Where attention fails on a view, call that kind of block latent, and try again."""
        while not (self.passes(_DECODE) and self.passes(_PROMPT)):
            failed = signature(self._block) if self._block is not None else None
            alike = [b for b in self._model.layers if failed in (None, signature(b))]
            given = {index for block in alike for index in self._given.get(id(block), ())}
            direct = {i for i, layer in enumerate(self.layers) if layer.kind == "attention"}
            if not (latent := given & direct or direct):
                return False
            for index in latent:
                self.layers[index] = replace(self.layers[index], kind="latent")
            self._hook(latent)
        return True

    def settle_batches(self) -> None:
        """Of latent layers only MLA is tried: other code may take a key's index for its place."""
        latent = {
            i for i, x in enumerate(self.layers) if x.kind == "latent" and x.pool == FULL_ATTENTION
        }
        per_head = MultiLinear, QuantizedMultiLinear
        blocks = self._blocks_of(latent)
        mla = blocks and all(any(isinstance(m, per_head) for m in b.modules()) for b in blocks)
        recurrent = [i for i, layer in enumerate(self.layers) if layer.kind == "recurrent"]
        for own in (
            {index: latent_batch(_BATCH) for index in latent if mla},
            {index: self._view(index, _BATCH) for index in recurrent},
        ):
            if own and self.passes(_BATCH, {i: one_batch(_BATCH, own[i]) for i in own}):
                for index in own:
                    self.layers[index] = replace(self.layers[index], takes_batches=True)

    def settle_recurrences(self) -> None:
        """Keep the guess for each kind of recurrent layer that does all its mixing in a view."""
        guesses = {
            index: guess
            for index, layer in enumerate(self.layers)
            if layer.kind == "recurrent" and (guess := _guess_recurrence(self._filled[index]))
        }
        for block in self._blocks_of(set(guesses)):
            for child in child_modules(block):
                if any(isinstance(module, nn.Conv1d) for module in child.modules()):
                    route_recurrence(child)
        for guess in set(guesses.values()):
            own = {i: DryRunRecurrentView(_PROMPTS, guess) for i in guesses if guesses[i] == guess}
            if self.passes(_PROMPTS, own) and all(view.complete for view in own.values()):
                for index in own:
                    self.layers[index] = replace(self.layers[index], recurrence=guess)

    def note_soft_caps(self) -> None:
        for block in self._model.layers:
            if cap := route_capped_attention(block):
                for index in self._given[id(block)]:
                    self.layers[index] = replace(self.layers[index], soft_cap=cap)

    def passes(self, layout: ForwardBatch, own: Mapping[int, Any] | None = None) -> bool:
        tokens = layout.shaped(mx.zeros(sum(layout.query_lens), mx.int32))
        shown = ((own or {}).get(i) or self._view(i, layout) for i in range(len(self.layers)))
        self._block = None
        try:
            with patched(self._model.layers, self._note_block):
                logits = self._model(tokens, cache=caches.rebuild(self._blanks, shown))
        except Exception:  # whatever the model's own code raises at a stand-in
            return False
        return bool(logits.shape[:2] == tokens.shape)

    def _view(self, index: int, layout: ForwardBatch) -> Any:
        layer = self.layers[index]
        if layer.kind == "attention":
            return DryRunAttentionView(layout, self.layers, index)
        if layer.kind == "latent":
            append = partial(after_zeros, _PAST - layer.pool.first_visible(_PAST))
            rows = [
                cache_adapters.LatentCache(layer.pool, past, append) for past in layout.context_lens
            ]
            return cache_adapters.SequenceViews(layout, rows)
        states = [copy.deepcopy(self._filled[index]) for _ in layout.query_lens]
        if layout.packed and not layout.decodes:
            return cache_adapters.SequenceViews(layout, states)
        return caches.stack(states)

    def _hook(self, indices: set[int]) -> None:
        for block in self._blocks_of(indices):
            if id(block) not in self._hooked:
                self._hooked.add(id(block))
                for child in filter(callable, child_modules(block)):
                    patch(child, cache_adapters.per_sequence)

    def _blocks_of(self, indices: set[int]) -> list[nn.Module]:
        return [b for b in self._model.layers if indices & {*self._given.get(id(b), ())}]

    def _note_caches(self, call: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
        given = {id(each) for each in caches.flatten([*args, *kwargs.values()])}
        indices = [index for index, cache in enumerate(self._filled) if id(cache) in given]
        self._given.setdefault(id(block), []).extend(indices)
        return call(block, *args, **kwargs)

    def _note_block(self, call: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
        self._block = block
        output = call(block, *args, **kwargs)
        self._block = None
        return output


def _describe(blank: Any, filled: Any) -> LayerCacheSpec:
    if type(blank) is stock.ArraysCache:
        return LayerCacheSpec("recurrent", blank=blank)
    slides = type(blank) is stock.RotatingKVCache and not blank.keep
    if not slides and type(blank) is not stock.KVCache:
        return LayerCacheSpec("opaque")
    pool = KVCacheGroup(window=blank.max_size) if slides else FULL_ATTENTION
    if filled.keys is None:  # the model never writes to it
        return LayerCacheSpec("attention", pool)
    if filled.offset != _PAST:  # it does not hold one entry for each token
        return LayerCacheSpec("opaque")
    keys, values = (Heads(a.shape[1], a.shape[3], a.dtype) for a in (filled.keys, filled.values))
    return LayerCacheSpec("attention", pool, keys, values)


def _guess_recurrence(filled: Any) -> Recurrence | None:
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
    """Keep as many tokens as the model's mask asks for, where its own cache is too short.

    plamo3's cache is one token short, so in mlx-lm its answer depends on the prefill chunk size.
    """
    if layer.mask_window and 0 < layer.pool.window < layer.mask_window:
        return replace(layer, pool=KVCacheGroup(window=layer.mask_window), mask_window=None)
    return layer


def _with_kv_options(
    layer: LayerCacheSpec, bits: int | None, max_size: int | None
) -> LayerCacheSpec:
    """They apply to plain full attention."""
    if layer.kind != "attention" or layer.pool != FULL_ATTENTION or not layer.keys.number:
        return layer
    if max_size and not layer.mask_window:
        return replace(layer, pool=KVCacheGroup(window=max_size, keep=SINK_TOKENS))
    groups = [n for n in (64, 32) if layer.keys.size % n == layer.values.size % n == 0]
    if bits and groups and not layer.has_sinks:
        return replace(layer, quantization=Quantization(groups[0], bits))
    return layer
