"""How far a model's logits are from mlx-lm's, on this machine's device and with its fast paths.

    python benchmarks/logits.py MODEL BUDGET_GIB

Three rows of random tokens are read together and then decode together. mlx-lm reads each alone, on
expanded weights. Its distance from itself in float32 shows what rounding alone does. That takes
four bytes a weight beside the budget, so cut a large model to a few layers first.
"""

import os
import sys
from pathlib import Path
from random import Random

import numpy as np

from launcher import make_plan
from launcher.checkpoint.locate import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.engine.scheduling.blocks import BlockManager
from launcher.hardware.detect import this_host
from launcher.hardware.gauge import make_gauge
from launcher.planning.plan import Plan

PROMPTS, STEPS = (1300, 250, 9), 16


def ours(plan: Plan, folder: Path, rows: list[list[int]]) -> np.ndarray:
    import mlx.core as mx

    from launcher.engine.core.startup import load_executor

    gauge = make_gauge(plan.hardware, this_host({}))
    config = EngineConfig.from_plan(plan)
    _, executor, warnings = load_executor(config, [folder], lambda: gauge([os.getpid()]))
    runner, blocks = executor.runner, BlockManager(plan.fit.model_spec)
    tables = [blocks.extend(blocks.empty, len(row), len(row), len(row)) for row in rows]
    runner.apply(blocks.take_changes())
    given, steps = list(zip(rows, PROMPTS, tables, strict=True)), []
    runner.forward([ScheduledSeq(row[:length], 0, table) for row, length, table in given])
    for step in range(STEPS):
        work = [ScheduledSeq([row[n + step]], n + step, table, True) for row, n, table in given]
        mx.eval(computed := runner.forward(work))
        steps.append(np.array(computed.logits.astype(mx.float32)))
    stores = sorted({type(store).__name__ for store in runner.stores})
    print(
        *stores,
        *warnings,
        *(runner.graph_runner.warnings if runner.graph_runner else ["no replay"]),
    )
    return np.stack(steps, axis=1)


def stock(folder: Path, rows: list[list[int]]) -> list[np.ndarray]:
    """In the model's own type, and in float32."""
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    def logits() -> np.ndarray:
        last = (model(mx.array([row]))[0, -STEPS:].astype(mx.float32) for row in rows)
        return np.stack([np.array(each) for each in last])

    mx.set_memory_limit(2**40)
    model = dequantize_model(load_model(folder)[0])
    narrow = logits()
    model.set_dtype(mx.float32)
    return [narrow, logits()]


def distance(actual: np.ndarray, expected: np.ndarray) -> str:
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return f"median {np.median(errors):.2%}, worst {errors.max():.2%}"


def main(model: str, budget_gib: str) -> None:
    os.environ["MLX_ENABLE_TF32"] = "0"
    overrides = {"model.name": model, "memory.budget_gib": float(budget_gib)}
    plan = make_plan(overrides, discover_config=False)
    prepare_process(EngineConfig.from_plan(plan))
    (folder,), vocab = fetch_models(plan.settings), range(plan.fit.model_spec.vocab_size)
    rows = [Random(length).choices(vocab, k=length + STEPS) for length in PROMPTS]
    own, (narrow, exact) = ours(plan, folder, rows), stock(folder, rows)
    print("launch against mlx-lm:", distance(own, narrow))
    print("launch against float32:", distance(own, exact))
    print("mlx-lm against float32:", distance(narrow, exact))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
