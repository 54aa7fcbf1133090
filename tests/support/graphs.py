"""Count the operations of a step in MLX's own graph."""

import io
import re
from collections import Counter

import mlx.core as mx


def operations(*trees):
    """Count, by name, the operations that evaluating these arrays would run."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *(array for tree in trees for array in tree))
    return Counter(dict(re.findall(r'(\d+) \[label ="(\w+)"', dot.getvalue())).values())


def next_step(engine):
    """Run the engine's next decode step, and count its operations up to the logits."""
    runner = engine.executor.runner
    counted = []

    def forward(scheduled_seqs, input_ids=None):
        logits, pending_state = computed = type(runner).forward(runner, scheduled_seqs, input_ids)
        counted.append(operations([logits], pending_state))
        return computed

    runner.forward = forward
    engine.step()
    del runner.forward
    return counted[0]
