"""Turning on the fast paths that the plan shows."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from launcher.engine.backends.cuda.blocks import fuse_blocks
from launcher.engine.backends.cuda.fusion import fuse_projections
from launcher.engine.backends.cuda.linear import speed_up_linears
from launcher.engine.backends.cuda.paged import PagedKV, PagedView, positions
from launcher.engine.backends.cuda.replay import Replay, Step
from launcher.engine.model import caches
from launcher.engine.model.layers import Anatomy
from launcher.engine.model.runner import Network
from launcher.engine.model.views import Layout
from launcher.engine.model.weights import dtype_of
from launcher.settings.schema import Fast


def fast_network(model: nn.Module, anatomy: Anatomy, fast: Fast) -> Network:
    if fast.linear_kernels:
        speed_up_linears(model)
    if fast.fused_projections:
        fuse_projections(model)
    if not fast.paged_attention or not anatomy.page_shape:
        return Network(model, anatomy)
    heads, head_size = anatomy.page_shape
    if fast.fused_blocks:
        fuse_blocks(model, head_size)
    full = [caches.is_full(cache) for cache in caches.flatten(anatomy.make_caches(model))]
    paged = PagedKV(sum(full), heads, head_size, getattr(mx, dtype_of(model)))
    replay = Replay(_decode_step(model)) if fast.compiled_decode and all(full) else None
    return Network(model, anatomy, paged, replay)


def _decode_step(model: nn.Module) -> Step:
    def step(tokens: mx.array, table: mx.array) -> mx.array:
        rows = len(tokens)
        layout = Layout([], [1] * rows, packed=True, positions=positions(table, rows))
        shown = caches.rebuild(make_prompt_cache(model), lambda n, _: PagedView(layout, table, n))
        return model(tokens[:, None], cache=shown)[:, 0]

    return step
