"""Compare an engine's logits: with mlx-lm's, batched with solo, and prompt cache with cold."""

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
from launcher.engine.verification.models import FAVOURED_TOKEN, VOCABULARY
from launcher.errors import LaunchError

# The first prompt spans two pages, and the second sequence crosses into a new page as it decodes.
_PROMPT_LENS = (290, 250, 40, 2)
_SHARED_TOKENS = 270
_COMPLETION_TOKENS = 12
# Every completion repeats one token, so that rounding cannot make two runs diverge. A draft head's
# guesses are accepted where that is the first of these, and rejected where it is the second.
_FORCED_TOKENS = (FAVOURED_TOKEN, FAVOURED_TOKEN + 2)


def measure_parity(engine: Engine, folder: Path) -> dict[str, float]:
    """Return each comparison's relative error: that of the median token of the worst request."""
    prompts = [Random(length).choices(range(VOCABULARY), k=length) for length in _PROMPT_LENS]

    engine.scheduler.spec_scheduler.ignore_times()

    def complete_cold(*batch: Sequence[int]) -> list[list[EngineOutput]]:
        engine.scheduler.drop_prompt_cache()
        return _complete(engine, batch)

    solo = [_logprobs(complete_cold(prompt)[0]) for prompt in prompts]
    batched = list(map(_logprobs, complete_cold(*prompts)))
    complete_cold([*prompts[0][:_SHARED_TOKENS], *prompts[2]])
    (reused,) = _complete(engine, prompts[:1])
    if reused[0].cached_tokens < round_down_to_step(_SHARED_TOKENS):
        raise LaunchError(f"{reused[0].cached_tokens} of {_SHARED_TOKENS} tokens were reused.")
    counts = engine.executor.counts
    if engine.executor.proposer.runner and not 0 < counts["accepted_drafts"] < counts["drafts"]:
        raise LaunchError(
            f"{counts['accepted_drafts']} of {counts['drafts']} drafts were accepted, "
            "where this model should accept some and reject some."
        )
    return {
        "against mlx-lm": _error(solo, _mlx_lm_logits(folder, prompts)),
        "batched against solo": _error(batched, solo),
        "reused against cold": _error([_logprobs(reused)], solo[:1]),
    }


def _complete(engine: Engine, prompts: Sequence[Sequence[int]]) -> list[list[EngineOutput]]:
    """Run these prompts together, and return the outputs of each."""
    completions: list[list[EngineOutput]] = [[] for _ in prompts]
    for request_id, prompt in enumerate(prompts):
        boundaries = (_SHARED_TOKENS,) if len(prompt) > _SHARED_TOKENS else ()
        sampling = SamplingParams(logit_bias={_forced_token(prompt): 40}, logprobs=VOCABULARY)
        engine.add(Request(request_id, prompt, _COMPLETION_TOKENS, sampling, boundaries=boundaries))
    while engine.busy or engine.scheduler.queue.waiting:
        for output in engine.step():
            if output.failure:
                raise LaunchError(output.failure.message)
            completions[output.request_id].append(output)
        if not engine.busy and engine.scheduler.queue.waiting:  # it waits for memory
            time.sleep(POLL_SECONDS)
    return completions


def _forced_token(prompt: Sequence[int]) -> int:
    return _FORCED_TOKENS[len(prompt) == _PROMPT_LENS[1]]


def _logprobs(completion: list[EngineOutput]) -> Floats:
    """Return a completion's logprobs as `[tokens, vocabulary]`."""
    tokens = [output.token for output in completion if output.token]
    return np.array([[logprob for _, logprob in sorted(token.alternatives)] for token in tokens])


def _mlx_lm_logits(folder: Path, prompts: Sequence[Sequence[int]]) -> list[Floats]:
    """Compute the reference logits with mlx-lm's own code.

    It runs in float32 on the CPU, which shares no kernel with a GPU and compiles none.
    """
    mx.disable_compile()
    with mx.stream(mx.cpu):
        model = lazy_model(folder, weight_files(folder), trust_remote_code=False)
        cast(model, "float32")
        inputs = [
            mx.array([[*prompt, *[_forced_token(prompt)] * (_COMPLETION_TOKENS - 1)]])
            for prompt in prompts
        ]
        return [np.array(model(tokens)[0, -_COMPLETION_TOKENS:]) for tokens in inputs]


def _error(actual: Sequence[Floats], expected: Sequence[Floats]) -> float:
    """Return the largest, over requests, of the median token's relative error.

    Logprobs are logits minus a constant, which the standard deviation ignores. The median ignores
    the few tokens at which a tie between experts went the other way.
    """
    errors = []
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (np.delete(logits, _FORCED_TOKENS, axis=-1) for logits in pair)
        errors.append(np.median((ours - theirs).std(axis=-1) / theirs.std(axis=-1)))
    return float(np.max(errors))
