"""Letting a draft model guess tokens, which the model then checks in one pass."""

import mlx.core as mx

from launcher.engine.execution.solo import Solo
from launcher.engine.model.runner import ModelRunner
from launcher.engine.protocol.step import Choice
from launcher.planning.shape import ModelShape


class Speculator:
    def __init__(self, runner: ModelRunner, shape: ModelShape, vocab: int, chunk: int) -> None:
        self.runner, self._shape, self._vocab, self._chunk = runner, shape, vocab, chunk
        self.proposed = self.accepted = 0
        self._key: int | None = None  # of the one choice that speculates
        self._sequence = Solo(runner, shape)

    def follow(self, key: int | None) -> None:
        if key != self._key:
            self.runner.reset()
            self._key, self._sequence = key, Solo(self.runner, self._shape)

    def guess(self, choice: Choice, count: int) -> list[mx.array]:
        """Lazy tokens; none while the draft is still catching up."""
        sequence, last = self._sequence, self._shape.vocab_size - 1
        sequence.length = min(sequence.length, len(choice.tokens) - 1)  # less the wrong guesses
        # Vocabularies are padded to different sizes, and MLX does not check an index.
        unread = [min(token, last) for token in choice.tokens[sequence.length :]]
        sequence.reserve(min(len(unread), self._chunk + 1) + count, len(choice.tokens))
        if len(unread) > 2:  # by one chunk a step, so that the answer never stalls
            chunk = unread[:-1][: self._chunk]
            sequence.read(chunk)
            if len(unread := unread[len(chunk) :]) > 1:
                return []
        guesses, fed = [], mx.array(unread, mx.uint32)
        for _ in range(count):
            fed = mx.argmax(sequence.logits_after(fed)[-1:, : self._vocab], axis=-1)
            mx.async_eval(fed)
            guesses.append(fed)
        return guesses

    def count_agreed(self, guesses: list[int], own: list[int]) -> int:
        """Every token is the model's own choice; a guess only decides how many come at once."""
        pairs = enumerate(zip(guesses, own, strict=False))
        agreed = next((index for index, (guess, token) in pairs if guess != token), len(guesses))
        self.proposed += len(guesses)
        self.accepted += agreed
        return agreed
