"""Counting the operations of a step from MLX's own graph."""

import io
import re
from collections import Counter

import mlx.core as mx


def operations(*trees):
    """Those that evaluating these arrays would run, by name."""
    mx.export_to_dot(dot := io.StringIO(), *(array for tree in trees for array in tree))
    return Counter(dict(re.findall(r'(\d+) \[label ="(\w+)"', dot.getvalue())).values())


def next_step(engine):
    """The operations of the engine's next decode step, up to the logits. It then runs as usual."""
    runner, counted = engine.executor.runner, []

    def forward(work, fed=None):
        logits, unsettled = computed = type(runner).forward(runner, work, fed)
        counted.append(operations([logits], unsettled))
        return computed

    runner.forward = forward
    engine.step()
    del runner.forward
    return counted[0]
