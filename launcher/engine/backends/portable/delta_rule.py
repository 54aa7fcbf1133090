"""Gated delta over a few tokens at once, as matmuls that read the state only once.

Without Metal's kernel, mlx-lm loops over the tokens, with eight operations for each. That makes
checking draft tokens nearly as slow as decoding them. But each token only adds a matrix of rank one
to the state S, its *update* u times its key k:

    u = gain (v - decay S k);  S = decay S + u k';  y = S q

So each u and each y is a term from the old state, plus a weighted sum of updates. Forward
substitution gives them all, and the updates then give the state after any of the tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

MIN_TOKENS = 3  # for fewer, the loop takes only a few more operations, or none


class Updates(NamedTuple):
    """What some tokens add to a state."""

    state: mx.array  # before the tokens, as `[1, value heads, value size, key size]`
    updates: mx.array  # `[key heads, value heads of each, value size, tokens]`
    keys: mx.array  # `[key heads, tokens, key size]`
    # For each token: what is left after it of the old state, and then of each token's update.
    decays: mx.array  # `[key heads, value heads of each, tokens, 1 + tokens]`

    def state_after(self, num_tokens: int) -> mx.array:
        """Return the state after the first `num_tokens` tokens."""
        num_key_heads, _, key_size = self.keys.shape
        decays = self.decays[:, :, num_tokens - 1 : num_tokens, : num_tokens + 1]
        of_state, of_updates = mx.split(decays, [1], axis=-1)
        updates = self.updates[..., :num_tokens] * of_updates
        old_state = self.state * of_state.reshape(-1, 1, 1)
        return mx.addmm(
            old_state.reshape(num_key_heads, -1, key_size),
            updates.reshape(num_key_heads, -1, num_tokens),
            self.keys[:, :num_tokens],
        ).reshape(self.state.shape)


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
    """Compute the updates and the outputs side by side, since each operation costs host time.

    Most arrays are `[key heads, value heads of each, 2, tokens, ...]`. The axis of size 2 has the
    terms of the updates, which come from the keys, and then those of the outputs, from the queries.
    """
    _, num_tokens, num_key_heads, key_size = k.shape
    value_size = v.shape[-1]
    token = np.arange(num_tokens)[:, None]
    source = np.arange(-1, num_tokens)  # the old state, and then each token's update
    is_update = mx.array([[[True]], [[False]]])
    # A token's update depends on the earlier ones, and its output on its own too.
    depends_on = mx.array(np.stack([source[1:] < token, source[1:] <= token]))

    def by_head(term: mx.array, size: int) -> mx.array:
        return term.reshape(num_tokens, num_key_heads, -1, 1, size).transpose(1, 2, 3, 0, 4)

    k_and_q = mx.where(is_update, by_head(k, key_size), by_head(q, key_size)).astype(mx.float32)
    k_and_q = k_and_q.reshape(num_key_heads, 2 * num_tokens, key_size)
    on_state = k_and_q @ state.reshape(num_key_heads, -1, key_size).swapaxes(1, 2)
    on_state = on_state.reshape(num_key_heads, 2, num_tokens, -1, value_size).moveaxis(3, 1)
    keys = k_and_q[:, :num_tokens]
    on_keys = (k_and_q @ keys.swapaxes(1, 2)).reshape(num_key_heads, 1, 2, num_tokens, num_tokens)

    # Products, not differences of logarithms, since a decay may be 0.
    decays = mx.cumprod(mx.where(mx.array(source < token), by_head(decay, 1), 1), axis=3)
    of_state, of_updates = mx.split(decays, [1], axis=-1)

    gain = by_head(gain, 1)
    from_state = of_state * on_state
    u_and_y = mx.where(is_update, gain * (by_head(v, value_size) - from_state), from_state)
    weights = mx.where(depends_on, mx.where(is_update, -gain, 1) * of_updates * on_keys, 0)
    # Each round finds one more update complete, and adds it to all that depends on it.
    for index, column in enumerate(mx.split(weights, num_tokens, axis=-1)):
        u_and_y += column * u_and_y[:, :, :1, index : index + 1]

    output = u_and_y[:, :, 1].moveaxis(2, 0).astype(q.dtype).reshape(v.shape)
    return output, u_and_y[:, :, 0].swapaxes(2, 3), keys, decays.squeeze(2)
