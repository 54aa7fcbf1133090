"""Replaying a decode step without running the model's Python.

With all KV in pages, a step is a function of its tokens and the page table alone. So `mx.compile`
can trace it once for each number of rows, whatever their lengths.
"""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from launcher.engine.backends.cuda.paged import PagedView, positions
from launcher.engine.model.caches import rebuild
from launcher.engine.model.views import Layout

Step = Callable[[mx.array, mx.array], mx.array]


def compile_step(model: nn.Module) -> Step:
    def step(tokens: mx.array, table: mx.array) -> mx.array:
        rows = len(tokens)
        layout = Layout([], [1] * rows, packed=True, positions=positions(table, rows))
        shown = rebuild(make_prompt_cache(model), lambda layer, _: PagedView(layout, table, layer))
        return model(tokens[:, None], cache=shown)[:, 0]

    compiled: Step = mx.compile(step)
    return compiled
