"""Letting a draft model guess tokens, which the model checks in one pass."""

import mlx.core as mx

from launcher.engine.execution.sampling import Sampler, sample
from launcher.engine.model.caches import State
from launcher.engine.model.runner import Network
from launcher.engine.protocol.request import Token
from launcher.engine.protocol.step import Row


class Speculator:
    def __init__(
        self, target: Network, draft: Network, vocab: int, draft_vocab: int, chunk: int
    ) -> None:
        self.target, self.draft = target, draft
        self._vocab, self._draft_vocab, self._chunk = vocab, draft_vocab, chunk
        self.proposed = self.accepted = 0
        self._states: dict[int, State] = {}  # of the one sequence that speculates

    def keep_only(self, key: int | None) -> None:
        if self._states and key not in self._states:
            self.draft.abandon()
            self._states = {}

    def step(self, row: Row, state: State, sampler: Sampler, count: int) -> list[Token]:
        """Every token is the model's own choice; a guess only decides how many come at once."""
        guesses = self._guess(row, count)
        fed = mx.concatenate([mx.array([row.tokens[-1]], mx.uint32), *guesses])
        start = state.length
        logits = self.target.extend(state, fed)[:, : self._vocab]
        sampled = sample(logits, [sampler] * len(fed), range(start + 1, state.length + 1))
        guessed = fed[1:].astype(mx.int32)
        mx.eval(sampled.arrays, guessed)
        tokens = sampled.read()
        pairs = enumerate(zip(guessed.tolist(), tokens, strict=False))
        agreed = next((index for index, (guess, own) in pairs if guess != own.id), len(guesses))
        state.rewind(start + agreed + 1)
        own = self._states[row.key]
        own.rewind(min(own.length, state.length))
        self.proposed += len(guesses)
        self.accepted += agreed
        return tokens[: agreed + 1]

    def _guess(self, row: Row, count: int) -> list[mx.array]:
        if row.key not in self._states:
            self._states[row.key] = self.draft.new_state()
        state = self._states[row.key]
        self.draft.reserve(state, row.capacity)
        # Vocabularies are padded to different sizes, and MLX does not check an index.
        unread = [min(token, self._draft_vocab - 1) for token in row.tokens[state.length :]]
        if len(unread) > 2:  # catch up by one chunk a step, so that the answer never stalls
            chunk = unread[:-1][: self._chunk]
            self.draft.prefill([(state, chunk)])
            if len(unread := unread[len(chunk) :]) > 1:
                return []
        guesses, fed = [], mx.array(unread, mx.uint32)
        for _ in range(count):
            logits = self.draft.extend(state, fed)[-1:, : self._vocab]
            fed = mx.argmax(logits, axis=-1)
            mx.async_eval(fed)
            guesses.append(fed)
        return guesses
