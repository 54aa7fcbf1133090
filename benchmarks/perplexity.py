"""Compare our perplexity on a text with mlx-lm's, on the same weights.

    python benchmarks/perplexity.py MODEL TEXT_FILE [--tokens N] [--dequantize]

On CPU, mlx-lm takes up to half a second for each token of a small quantized model. With
--dequantize it runs in float32 instead, which is exact, and quick with OpenBLAS.
"""

import argparse
from pathlib import Path

import numpy as np

from launcher import make_plan
from launcher.checkpoint import fetch_models
from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.hardware.gauge import Reading

WINDOW = 256  # the text is scored in separate pieces of this many tokens


def our_losses(config: EngineConfig, folder: Path, pieces: list[list[int]]) -> np.ndarray:
    from launcher.engine.core.startup import start_engine

    engine, _ = start_engine(config, [folder], lambda: Reading(None, None), use_disk=False)
    losses = []
    for number, piece in enumerate(pieces):
        engine.add(Request(number, piece, 1, SamplingParams(logprobs=0), prompt_logprobs=True))
        while engine.busy:
            losses += [-token.logprob for out in engine.step() for token in out.prompt_tokens]
    return np.array(losses)


def mlx_lm_losses(folder: Path, pieces: list[list[int]], dequantize: bool) -> np.ndarray:
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    model, _ = load_model(folder)
    if dequantize:
        model.set_dtype(mx.float32)
        model = dequantize_model(model)
    losses = []
    for piece in pieces:
        logits = np.array(model(mx.array([piece[:-1]]))[0].astype(mx.float32))
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), piece[1:]])
    return np.concatenate(losses)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--dequantize", action="store_true")
    args = parser.parse_args()
    plan = make_plan({"model.name": args.model}, discover_config=False)
    config = EngineConfig.from_plan(plan)
    prepare_process(config)
    from tokenizers import Tokenizer

    folder = fetch_models(plan.settings)[0]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text("utf-8-sig")).ids[: args.tokens + 1]
    pieces = [tokens[start : start + WINDOW + 1] for start in range(0, len(tokens) - 1, WINDOW)]
    ours = our_losses(config, folder, pieces)
    theirs = mlx_lm_losses(folder, pieces, args.dequantize)
    excess = ours - theirs
    print(
        f"{len(ours)} tokens: {np.exp(ours.mean()):.3f} against {np.exp(theirs.mean()):.3f}, "
        f"{excess.mean():+.2%} with a standard error of {excess.std() / len(excess) ** 0.5:.2%}. "
        f"The worst token, number {abs(excess).argmax()}, is off by {abs(excess).max():.2f} nats."
    )


if __name__ == "__main__":
    main()
