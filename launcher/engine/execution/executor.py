"""Carrying out the scheduler's batches on the device."""

from collections.abc import Callable

import mlx.core as mx

from launcher.engine.execution.allocator import Allocator
from launcher.engine.execution.sampling import Sampled, Sampler, sample
from launcher.engine.execution.speculation import Speculator
from launcher.engine.model.caches import State
from launcher.engine.model.runner import Network
from launcher.engine.protocol.request import Token
from launcher.engine.protocol.step import Batch, Open

Pending = Callable[[], dict[int, list[Token]]]  # waits for a step, and gives each row's tokens


class Runner:
    def __init__(
        self, network: Network, speculator: Speculator | None, allocator: Allocator, vocab: int
    ) -> None:
        self.network, self.speculator, self.allocator = network, speculator, allocator
        self._vocab = vocab
        self._states: dict[int, State] = {}
        self._samplers: dict[int, Sampler] = {}  # of the rows in the last decode step, in order
        self._last: Sampled | None = None

    def run(self, batch: Batch) -> Pending | None:
        keys = [row.key for row in batch.decode]
        if keys != list(self._samplers):
            self.network.dissolve()
        if self.speculator:
            self.speculator.keep_only(None if batch.draft_tokens is None else keys[0])
        for key in batch.drop:
            self._states.pop(key, None)
        self._samplers = {
            row.key: self._samplers.get(row.key)
            or Sampler(row.sampling, row.tokens, row.prompt_length, self._vocab)
            for row in batch.decode
        }
        self.allocator.allow(batch.buffer_bytes, batch.active_bytes)
        for each in batch.open:
            self._open(each)
        self.network.prefill([(self._states[each.key], each.tokens) for each in batch.prefill])
        for each in batch.snapshots:
            self._open(each)
        for row in batch.decode:
            self.network.reserve(self._states[row.key], row.capacity)
        if self.speculator and batch.draft_tokens is not None:
            state, sampler = self._states[keys[0]], self._samplers[keys[0]]
            tokens = self.speculator.step(batch.decode[0], state, sampler, batch.draft_tokens)
            return lambda: {keys[0]: tokens}
        fed = [row.tokens[-1] for row in batch.decode]
        return self._decode(mx.array(fed, mx.uint32)) if fed else None

    def advance(self) -> Pending:
        """Decode the same rows again, without waiting for the tokens that this feeds them."""
        assert self._last is not None
        return self._decode(self._last.tokens)

    def reset(self) -> None:
        mx.synchronize()
        self.network.abandon()
        if self.speculator:
            self.speculator.keep_only(None)
        self._states, self._samplers, self._last = {}, {}, None

    def _open(self, order: Open) -> None:
        if order.source is None:
            state = self.network.new_state()
            self.network.reserve(state, order.capacity)
        else:
            state = self.network.fork(self._states[order.source], order.length, order.capacity)
        self._states[order.key] = state

    def _decode(self, fed: mx.array) -> Pending:
        keys = list(self._samplers)
        states = [self._states[key] for key in keys]
        logits, held = self.network.decode(states, fed)
        if logits.shape[-1] > self._vocab:
            logits = logits[:, : self._vocab]
        self._last = sampled = sample(
            logits, list(self._samplers.values()), [s.length for s in states]
        )
        del logits
        mx.async_eval(sampled.arrays, held)
        return lambda: {key: [token] for key, token in zip(keys, sampled.read(), strict=True)}
