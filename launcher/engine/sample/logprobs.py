"""The log-probabilities of a prompt's own tokens."""

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from launcher.engine.model.runner import ForwardOutput
from launcher.engine.protocol.request import Token
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample.sampler import take_along_rows

WholePass = Callable[
    [Sequence[ScheduledSeq], mx.array | None], ForwardOutput
]  # as `ModelRunner.forward`


def compute_prompt_logprobs(
    forward: WholePass, work: ScheduledSeq, choice: SamplingState, vocab: int
) -> list[Token] | None:
    """Read a chunk, and rate the token after each of its own. None if they are not numbers."""
    targets = list(choice.tokens[work.position + 1 : work.position + work.length + 1])
    logits, unsettled = forward([work], None)
    assert logits is not None
    logits = logits[:, :vocab].astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    columns = mx.array(targets, mx.uint32)[:, None]
    if count := min(choice.request.sampling.logprobs or 0, vocab):
        best = mx.argpartition(-logprobs, count - 1, axis=-1)[:, :count]
        columns = mx.concatenate([columns, best], axis=-1)
    values = take_along_rows(logprobs, columns)
    del logits, logprobs
    mx.eval(columns, values, unsettled)
    tokens = [
        Token(ids[0], own, tuple(sorted(zip(ids[1:], rest, strict=True), key=lambda p: -p[1])))
        for ids, (own, *rest) in zip(columns.tolist(), values.tolist(), strict=True)
    ]
    return None if any(math.isnan(token.logprob or 0) for token in tokens) else tokens
