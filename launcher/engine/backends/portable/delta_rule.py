"""Gated delta over a few tokens at once, as matmuls that read the state only once.

Without Metal's kernel, mlx-lm loops over the tokens, with eight operations for each. That makes
checking draft tokens nearly as slow as decoding them. But each token only adds a matrix of rank one
to the state S, its *update* u times its key k:

    u = gain (v - decay S k);  S = decay S + u k';  y = S q

So the updates solve a small triangular system, and give the state after any of the tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

MIN_TOKENS = 3  # the loop takes no more operations for fewer


class Updates(NamedTuple):
    """What some tokens add to a state. Each array begins with `[1, heads]`."""

    state: mx.array  # before the tokens
    updates: mx.array  # a row for each token, like `keys`
    keys: mx.array
    # For each token: what is left after it of the old state, and then of each token's update.
    decays: mx.array

    def state_after(self, num_tokens: int) -> mx.array:
        """Return the state after the first `num_tokens` tokens."""
        decays = self.decays[..., num_tokens - 1 : num_tokens, : num_tokens + 1]
        updates = self.updates[..., :num_tokens, :].swapaxes(-1, -2) * decays[..., 1:]
        return mx.addmm(self.state * decays[..., :1], updates, self.keys[..., :num_tokens, :])


def solve(terms: Sequence[mx.array], state: mx.array) -> tuple[mx.array, Updates]:
    """Return one sequence's outputs and updates.

    `terms` are its q, k, v, decay and gain, each as `[1, tokens, heads, ...]`.
    """
    output, *arrays = _solve(*terms, state)
    return output, Updates(state, *arrays)


@mx.compile
def _solve(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, gain: mx.array, state: mx.array
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    _, num_tokens, num_heads, _ = v.shape
    both = mx.repeat(mx.concatenate([k, q], axis=1), num_heads // k.shape[2], axis=2)
    both = both.swapaxes(1, 2).astype(mx.float32)
    keys = both[:, :, :num_tokens]
    keys_on_state, queries_on_state = mx.split(both @ state.swapaxes(-1, -2), 2, axis=2)
    keys_on_keys, queries_on_keys = mx.split(both @ keys.swapaxes(-1, -2), 2, axis=2)

    # Products, not differences of logarithms, since a decay may be 0.
    token = mx.arange(num_tokens)[:, None]
    source = mx.arange(-1, num_tokens)
    decay, gain = (term.swapaxes(1, 2)[..., None] for term in (decay, gain))
    decays = mx.cumprod(mx.where(source < token, decay, 1), axis=2)
    of_state, of_updates = mx.split(decays, [1], axis=-1)

    # Each round of this forward substitution settles one more token's update.
    updates = independent = gain * (v.swapaxes(1, 2) - of_state * keys_on_state)
    coupling = mx.where(source[1:] < token, -gain * of_updates * keys_on_keys, 0)
    for _ in range(num_tokens - 1):
        updates = mx.addmm(independent, coupling, updates)

    weights = mx.where(source[1:] <= token, of_updates * queries_on_keys, 0)
    output = mx.addmm(of_state * queries_on_state, weights, updates)
    return output.swapaxes(1, 2).astype(q.dtype), updates, keys, decays
