"""Submitting an HTTP request's choices to the engine, and turning its outputs into deltas."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from launcher.engine.protocol.request import EngineOutput, Failure, Finish, Request, Token
from launcher.text.parsing.events import End, Reasoning
from launcher.text.parsing.output_decoder import OutputDecoder
from server.api.common.errors import ApiError
from server.api.common.writer import Delta, Usage
from server.http.request_memory import Reservation
from server.metrics import Metrics
from server.models.served_model import ServedModel
from server.requests.prepared_request import PreparedRequest

MAX_BACKLOG = 16_384  # tokens and alternatives that wait for a reader that has stopped
_ENTRY_BYTES = 256  # the memory of one such token or alternative
_STEPS_BEHIND = 16  # a reader that keeps up is never further behind the engine
_OUTPUTS_AT_ONCE = 64

_request_ids = count()


class OutputProcessor:
    """Follows one HTTP request through the engine. Each of its choices is one engine request."""

    def __init__(
        self,
        prepared: PreparedRequest,
        model: ServedModel,
        metrics: Metrics,
        reservation: Reservation,
    ) -> None:
        self.first_token_seconds: float | None = None
        self._prepared = prepared
        self._processor = model.processor
        self._reservation = reservation
        self._engine_client = model.engine_client
        self._first_token = metrics.of(model, metrics.first_token)
        self._inter_token = metrics.of(model, metrics.inter_token)
        # From the engine's request id to the choice's index. The dicts below have the same keys.
        self._unfinished = {
            next(_request_ids): choice_index for choice_index in range(prepared.choices)
        }
        self._decoders: dict[int, OutputDecoder] = {}
        self._num_echoed: dict[int, int] = {}  # prompt tokens that were sent back
        self._cached_tokens = [0] * prepared.choices
        self._num_completion_tokens = self._num_reasoning_tokens = 0
        self._began = time.monotonic()
        self._last_token_time: dict[int, float] = {}
        self._num_timed_tokens = 0
        self._unread: deque[EngineOutput] = deque()
        self._backlog = 0
        self._arrived = asyncio.Event()

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def waits_for_memory(self) -> bool:
        """Whether other programs' use of memory keeps one of the choices from starting."""
        return not self._engine_client.stats.held.isdisjoint(self._unfinished)

    @property
    def usage(self) -> Usage:
        prompt = sum(len(prompt.tokens) for prompt in self._prepared.prompts)
        cached = sum(self._cached_tokens[:: self._prepared.n])
        prompt_seconds = self.first_token_seconds or 0
        first_token_time = self._began + prompt_seconds
        last_token_time = max([first_token_time, *self._last_token_time.values()])
        return Usage(
            prompt,
            cached,
            self._num_completion_tokens,
            self._num_reasoning_tokens,
            prompt_seconds,
            last_token_time - first_token_time,
            self._num_timed_tokens,
        )

    def start(self) -> None:
        """Submit every choice. They share a group, so the scheduler gives them one fair share."""
        prepared = self._prepared
        group = min(self._unfinished)

        def make_request(request_id: int, choice_index: int) -> Request:
            prompt = prepared.prompts[choice_index // prepared.n]
            return Request(
                request_id,
                prompt.tokens,
                None if prepared.max_tokens is None else max(prepared.max_tokens, 1),
                replace(prepared.sampling, seed=prepared.sampling.seed + (choice_index << 64)),
                prepared.stop_tokens,
                prompt.boundaries,
                group=group,
                prompt_logprobs=prepared.scores_prompt,
                grammar=prompt.grammar,
                cache_salt=prepared.cache_salt,
                reasoning_markers=prompt.reasoning_markers,
                mm_items=prepared.mm_items,
            )

        requests = [make_request(*ids) for ids in self._unfinished.items()]
        self._engine_client.submit(requests, self._deliver)

    def cancel(self) -> None:
        for request_id in self._unfinished:
            self._engine_client.cancel(request_id)

    async def next_deltas(self, timeout: float = 60) -> list[Delta]:
        """Return the deltas that arrived since the last call, or none after `timeout` seconds."""
        if not self._unread:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(timeout, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
        outputs = [self._unread.popleft() for _ in range(min(len(self._unread), _OUTPUTS_AT_ONCE))]
        self._add_backlog(-sum(map(_count_entries, outputs)))
        deltas = [delta for output in outputs for delta in self._to_deltas(output)]
        if deltas and self.done:
            deltas[-1] = deltas[-1]._replace(usage=self.usage)
        return deltas

    def _to_deltas(self, output: EngineOutput) -> Iterator[Delta]:
        request_id = output.request_id
        if request_id not in self._unfinished:
            return
        if output.failure:
            raise ApiError.of(output.failure)
        if self._prepared.scores_prompt:
            yield from self._echo(request_id, output.prompt_tokens)
        if output.token and request_id in self._unfinished:
            self._cached_tokens[self._unfinished[request_id]] = output.cached_tokens
            yield self._decode(request_id, output.token, output.finish)

    def _echo(self, request_id: int, prompt_tokens: Sequence[Token]) -> Iterator[Delta]:
        """Yield the prompt's own tokens with their log-probabilities, for `echo`.

        Nothing predicts a prompt's first token, so the engine does not send that one.
        """
        choice_index = self._unfinished[request_id]
        prompt = self._prepared.prompts[choice_index // self._prepared.n].tokens
        if request_id not in self._num_echoed:
            prompt_tokens = [Token(prompt[0]), *prompt_tokens]
        for token in prompt_tokens:
            num_echoed = self._num_echoed.get(request_id, 0) + 1
            self._num_echoed[request_id] = num_echoed
            is_last = self._prepared.max_tokens == 0 and num_echoed == len(prompt)
            if is_last:
                self._finish(request_id)
            yield Delta(
                choice_index,
                prompt,
                num_echoed == 1,
                token,
                [],
                "length" if is_last else None,
                True,
            )

    def _decode(self, request_id: int, token: Token, finish: Finish | None) -> Delta:
        """Detokenize and parse one sampled token, and finish its choice if that was the last."""
        choice_index = self._unfinished[request_id]
        prompt = self._prepared.prompts[choice_index // self._prepared.n]
        is_first = request_id not in self._decoders and request_id not in self._num_echoed
        if self._prepared.max_tokens == 0:  # the request only fills the prompt cache
            self._finish(request_id)
            return Delta(choice_index, prompt.tokens, is_first, token, [End("length")], "length")
        if request_id not in self._decoders:
            stop = self._prepared.stop
            min_tokens = self._prepared.sampling.min_tokens
            self._decoders[request_id] = OutputDecoder(self._processor, prompt, stop, min_tokens)
        decoder = self._decoders[request_id]
        events = decoder.feed(token.id, finish)
        if not self._prepared.include_reasoning:
            events = [event for event in events if not isinstance(event, Reasoning)]
        self._num_completion_tokens += 1
        if decoder.finish:
            self._num_reasoning_tokens += self._decoders.pop(request_id).reasoning_tokens
            self._finish(request_id)
        context_full = decoder.finish == "length" and decoder.tokens != self._prepared.max_tokens
        return Delta(
            choice_index,
            prompt.tokens,
            is_first,
            token,
            events,
            decoder.finish,
            context_full=context_full,
        )

    def _finish(self, request_id: int) -> None:
        del self._unfinished[request_id]
        self._engine_client.cancel(request_id)

    def _deliver(self, output: EngineOutput) -> None:
        """Queue an output for the response, or fail the request if its client stopped reading."""
        if output.token:
            self._record_latency(output.request_id)
        allowed_lag = 2 if output.prompt_tokens else _STEPS_BEHIND
        is_behind = len(self._unread) > allowed_lag * len(self._unfinished)
        if is_behind and (self._backlog > MAX_BACKLOG or self._reservation.queue_memory.overdrawn):
            self.cancel()
            self._unread.clear()
            self._add_backlog(-self._backlog)
            message = "The client stopped reading, so the answer was ended."
            output = EngineOutput(min(self._unfinished), failure=Failure("engine_error", message))
        self._unread.append(output)
        self._add_backlog(_count_entries(output))
        self._arrived.set()

    def _add_backlog(self, entries: int) -> None:
        self._backlog += entries
        self._reservation.add(entries * _ENTRY_BYTES)

    def _record_latency(self, request_id: int) -> None:
        """Record the time to the first token, or the time since the previous one."""
        now = time.monotonic()
        if request_id in self._last_token_time:
            self._inter_token.observe(now - self._last_token_time[request_id])
            self._num_timed_tokens += 1
        else:
            self.first_token_seconds = self.first_token_seconds or now - self._began
            self._first_token.observe(now - self._began)
        self._last_token_time[request_id] = now


def _count_entries(output: EngineOutput) -> int:
    tokens = [output.token] if output.token else output.prompt_tokens
    return sum(1 + len(token.alternatives) for token in tokens)
