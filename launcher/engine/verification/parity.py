"""One engine's logits: against mlx-lm's, batched against solo, and reused against cold."""

import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

import mlx.core as mx
import numpy as np

from launcher.checkpoint.files import weight_files
from launcher.engine.backends.kernel_check.error_report import Floats
from launcher.engine.core.engine import Engine
from launcher.engine.model.loader import lazy_model
from launcher.engine.model.weights import cast
from launcher.engine.protocol.request import EngineOutput, Request, SamplingParams
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.engine.scheduling.prompt_cache import round_down_to_step
from launcher.engine.verification.models import VOCABULARY
from launcher.errors import LaunchError

# The first has a second page, which the last tokens of the next reach while it decodes.
_PROMPTS = (290, 250, 40, 2)
_SHARED_TOKENS, _ANSWER_TOKENS = 270, 12
# Every answer repeats one token, so that rounding cannot lead two runs apart.
_FORCED = 0
_SAMPLING = SamplingParams(logit_bias={_FORCED: 40}, logprobs=VOCABULARY)


def measure_parity(engine: Engine, folder: Path) -> dict[str, float]:
    """Each comparison's relative error, of the worst request's median token."""
    prompts = [Random(length).choices(range(VOCABULARY), k=length) for length in _PROMPTS]

    def cold(*given: Sequence[int]) -> list[list[EngineOutput]]:
        engine.scheduler.drop_prompt_cache()
        return _answer(engine, given)

    solo = [_logits(cold(prompt)[0]) for prompt in prompts]
    batched = list(map(_logits, cold(*prompts)))
    cold([*prompts[0][:_SHARED_TOKENS], *prompts[2]])
    (reused,) = _answer(engine, prompts[:1])
    if reused[0].cached_tokens < round_down_to_step(_SHARED_TOKENS):
        raise LaunchError(f"{reused[0].cached_tokens} of {_SHARED_TOKENS} tokens were reused.")
    return {
        "against mlx-lm": _error(solo, _stock_logits(folder, prompts)),
        "batched against solo": _error(batched, solo),
        "reused against cold": _error([_logits(reused)], solo[:1]),
    }


def _answer(engine: Engine, prompts: Sequence[Sequence[int]]) -> list[list[EngineOutput]]:
    answers: list[list[EngineOutput]] = [[] for _ in prompts]
    for number, prompt in enumerate(prompts):
        boundaries = (_SHARED_TOKENS,) if len(prompt) > _SHARED_TOKENS else ()
        engine.add(Request(number, prompt, _ANSWER_TOKENS, _SAMPLING, boundaries=boundaries))
    while engine.busy or engine.scheduler.queue.waiting:
        for output in engine.step():
            if output.failure:
                raise LaunchError(output.failure.message)
            answers[output.request_id].append(output)
        time.sleep(0 if engine.busy else POLL_SECONDS * bool(engine.scheduler.queue.waiting))
    return answers


def _logits(answer: list[EngineOutput]) -> Floats:
    tokens = [output.token for output in answer if output.token]
    return np.array([[logprob for _, logprob in sorted(each.alternatives)] for each in tokens])


def _stock_logits(folder: Path, prompts: Sequence[Sequence[int]]) -> list[Floats]:
    """In float32 on the CPU, which shares no kernel with a GPU and compiles none."""
    mx.disable_compile()
    with mx.stream(mx.cpu):
        model = lazy_model(folder, weight_files(folder), trust_remote_code=False)
        cast(model, "float32")
        rows = [mx.array([[*prompt, *[_FORCED] * (_ANSWER_TOKENS - 1)]]) for prompt in prompts]
        return [np.array(model(row)[0, -_ANSWER_TOKENS:]) for row in rows]


def _error(actual: Sequence[Floats], expected: Sequence[Floats]) -> float:
    """Log-probabilities are logits less a constant. The median outvotes a tie between experts."""
    errors = []
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (np.delete(each, _FORCED, axis=-1) for each in pair)
        errors.append(np.median((ours - theirs).std(axis=-1) / theirs.std(axis=-1)))
    return float(np.max(errors))
