"""Compute the log-probabilities of a prompt's tokens."""

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from launcher.engine.model.runner import ForwardOutput
from launcher.engine.protocol.request import Token
from launcher.engine.protocol.scheduler_output import SamplingState, ScheduledSeq
from launcher.engine.sample.gather import take_along_rows
from launcher.engine.sample.selection import to_tiles, top_tokens

# A forward pass through the whole model, with the signature of `ModelRunner.forward`.
ModelForward = Callable[[Sequence[ScheduledSeq], mx.array | None], ForwardOutput]


def compute_prompt_logprobs(
    forward: ModelForward, scheduled: ScheduledSeq, state: SamplingState, vocab_size: int
) -> list[Token] | None:
    """Prefill one chunk, and return the log-probability of the token that follows each position.

    Return None if the model's output is NaN.
    """
    first_target = scheduled.position + 1
    target_ids = list(state.tokens[first_target : first_target + scheduled.length])
    logits, pending_state = forward([scheduled], None)
    assert logits is not None
    logits = logits[:, :vocab_size].astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)

    # Column 0 is the prompt's token, and the other columns are the most likely alternatives.
    token_ids = mx.array(target_ids, mx.uint32)[:, None]
    num_alternatives = min(state.request.sampling.logprobs or 0, vocab_size)
    if num_alternatives:
        top_ids = _most_likely(logprobs, num_alternatives)
        token_ids = mx.concatenate([token_ids, top_ids], axis=-1)
    selected = take_along_rows(logprobs, token_ids)
    del logits, logprobs
    mx.eval(token_ids, selected, pending_state)

    tokens = [
        Token(ids[0], values[0], tuple(zip(ids[1:], values[1:], strict=True)))
        for ids, values in zip(token_ids.tolist(), selected.tolist(), strict=True)
    ]
    return None if any(math.isnan(token.logprob or 0) for token in tokens) else tokens


def _most_likely(logprobs: mx.array, count: int) -> mx.array:
    tiles = to_tiles(logprobs)
    token_ids, _ = top_tokens(tiles, tiles.max(axis=-1), count)
    return token_ids.astype(mx.uint32)
