"""Measure how far our logits are from mlx-lm's, on this machine's device with its fast paths.

    python benchmarks/logits.py MODEL BUDGET_GIB

Three sequences of random tokens are prefilled and decoded in one batch. mlx-lm runs each alone, on
dequantized weights. Its distance from its own float32 run shows the error of rounding alone. That
run takes four bytes a weight on top of the budget, so cut a large model to a few layers first.
"""

import os
import sys
from pathlib import Path
from random import Random

import numpy as np

from launcher import make_plan
from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.planning.plan import Plan

PROMPT_LENGTHS = (1300, 250, 9)
NUM_STEPS = 16


def our_logits(plan: Plan, folder: Path, sequences: list[list[int]]) -> np.ndarray:
    """Return the engine's logits from decoding the last NUM_STEPS tokens of each sequence."""
    import mlx.core as mx

    from launcher.engine.core.startup import load_executor

    gauge = make_gauge(plan.hardware, this_host({}))
    config = EngineConfig.from_plan(plan)
    _, executor, warnings = load_executor(config, [folder], lambda: gauge([os.getpid()]))
    runner = executor.runner
    blocks = BlockManager(plan.fit.model_spec)
    block_tables = [
        blocks.extend(blocks.empty, len(tokens), len(tokens), len(tokens)) for tokens in sequences
    ]
    runner.apply(blocks.take_changes())
    inputs = list(zip(sequences, PROMPT_LENGTHS, block_tables, strict=True))
    steps = []
    runner.forward(
        [ScheduledSeq(tokens[:length], 0, block_table) for tokens, length, block_table in inputs]
    )
    for step in range(NUM_STEPS):
        scheduled = [
            ScheduledSeq([tokens[length + step]], length + step, block_table, True)
            for tokens, length, block_table in inputs
        ]
        computed = runner.forward(scheduled)
        mx.eval(computed)
        steps.append(np.array(computed.logits.astype(mx.float32)))
    stores = sorted({type(store).__name__ for store in runner.stores})
    print(
        *stores,
        *warnings,
        *(runner.graph_runner.warnings if runner.graph_runner else ["no replay"]),
    )
    return np.stack(steps, axis=1)


def mlx_lm_logits(folder: Path, sequences: list[list[int]]) -> list[np.ndarray]:
    """Return mlx-lm's logits for the same positions: in the model's dtype, and in float32."""
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    def logits() -> np.ndarray:
        last = (
            model(mx.array([tokens]))[0, -NUM_STEPS:].astype(mx.float32) for tokens in sequences
        )
        return np.stack([np.array(seq_logits) for seq_logits in last])

    mx.set_memory_limit(2**40)
    model = dequantize_model(load_model(folder)[0])
    native = logits()
    model.set_dtype(mx.float32)
    return [native, logits()]


def distance(actual: np.ndarray, expected: np.ndarray) -> str:
    """Format the median and the worst relative error over all positions."""
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return f"median {np.median(errors):.2%}, worst {errors.max():.2%}"


def main(model: str, budget_gib: str) -> None:
    os.environ["MLX_ENABLE_TF32"] = "0"
    overrides = {"model.name": model, "memory.budget_gib": float(budget_gib)}
    plan = make_plan(overrides, discover_config=False)
    prepare_process(EngineConfig.from_plan(plan))
    (folder,) = fetch_models(plan.settings)
    vocab = range(plan.fit.model_spec.vocab_size)
    sequences = [Random(length).choices(vocab, k=length + NUM_STEPS) for length in PROMPT_LENGTHS]
    ours = our_logits(plan, folder, sequences)
    native, exact = mlx_lm_logits(folder, sequences)
    print("launch against mlx-lm:", distance(ours, native))
    print("launch against float32:", distance(ours, exact))
    print("mlx-lm against float32:", distance(native, exact))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
