"""One HTTP request's choices, on their way through the engine."""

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
_ENTRY_BYTES = 256  # of each of those
_STEPS_BEHIND = 16  # a reader that keeps up is never further behind the engine
_STEPS_AT_ONCE = 64

_serial = count()


class OutputProcessor:
    def __init__(
        self, job: PreparedRequest, model: ServedModel, metrics: Metrics, charge: Reservation
    ) -> None:
        self.first_token_seconds: float | None = None
        self._job, self._codec, self._charge = job, model.processor, charge
        self._supervisor = model.engine_client
        self._first_token = metrics.of(model, metrics.first_token)
        self._inter_token = metrics.of(model, metrics.inter_token)
        self._unfinished = {next(_serial): index for index in range(job.choices)}
        self._answers: dict[int, OutputDecoder] = {}  # of the choices that have begun and not ended
        self._echoed: dict[int, int] = {}  # how many tokens of each choice's prompt
        self._cached = [0] * job.choices
        self._tokens = self._reasoning_tokens = 0
        self._began = time.monotonic()
        self._last_token: dict[int, float] = {}
        self._unread: deque[EngineOutput] = deque()
        self._backlog = 0
        self._arrived = asyncio.Event()

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def held(self) -> bool:
        return not self._supervisor.stats.held.isdisjoint(self._unfinished)

    @property
    def usage(self) -> Usage:
        prompt = sum(len(prompt.tokens) for prompt in self._job.prompts)
        cached = sum(self._cached[:: self._job.n])
        return Usage(prompt, cached, self._tokens, self._reasoning_tokens)

    def start(self) -> None:
        job, group = self._job, min(self._unfinished)

        def request(number: int, index: int) -> Request:
            prompt = job.prompts[index // job.n]
            return Request(
                number,
                prompt.tokens,
                None if job.max_tokens is None else max(job.max_tokens, 1),
                replace(job.sampling, seed=job.sampling.seed + (index << 64)),
                job.stop_tokens,
                prompt.boundaries,
                group=group,
                prompt_logprobs=job.scores_prompt,
                grammar=prompt.grammar,
                cache_salt=job.cache_salt,
            )

        self._supervisor.submit(
            [request(*each) for each in self._unfinished.items()], self._deliver
        )

    def cancel(self) -> None:
        for number in self._unfinished:
            self._supervisor.cancel(number)

    async def steps(self, timeout: float = 60) -> list[Delta]:
        """What has come since the last call; empty if nothing comes in time."""
        if not self._unread:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(timeout, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
        outputs = [self._unread.popleft() for _ in range(min(len(self._unread), _STEPS_AT_ONCE))]
        self._count_backlog(-sum(map(_entries, outputs)))
        return [step for output in outputs for step in self._read(output)]

    def _read(self, output: EngineOutput) -> Iterator[Delta]:
        number = output.request_id
        if number not in self._unfinished:
            return
        if output.failure:
            raise ApiError.of(output.failure)
        if self._job.scores_prompt:
            yield from self._echo(number, output.prompt_tokens)
        if output.token and number in self._unfinished:
            self._cached[self._unfinished[number]] = output.cached_tokens
            yield self._feed(number, output.token, output.finish)

    def _echo(self, number: int, scored: Sequence[Token]) -> Iterator[Delta]:
        """Nothing predicts a prompt's first token, so the engine sends it no score."""
        index = self._unfinished[number]
        prompt = self._job.prompts[index // self._job.n].tokens
        for token in scored if number in self._echoed else [Token(prompt[0]), *scored]:
            count = self._echoed[number] = self._echoed.get(number, 0) + 1
            if ends := self._job.max_tokens == 0 and count == len(prompt):
                self._finish(number)
            yield Delta(index, prompt, count == 1, token, [], "length" if ends else None, True)

    def _feed(self, number: int, token: Token, finish: Finish | None) -> Delta:
        index = self._unfinished[number]
        prompt = self._job.prompts[index // self._job.n]
        first = number not in self._answers and number not in self._echoed
        if self._job.max_tokens == 0:  # the request only fills the prompt cache
            self._finish(number)
            return Delta(index, prompt.tokens, first, token, [End("length")], "length")
        if number not in self._answers:
            self._answers[number] = OutputDecoder(self._codec, prompt, self._job.stop)
        answer = self._answers[number]
        events = answer.feed(token.id, finish)
        if not self._job.include_reasoning:
            events = [event for event in events if not isinstance(event, Reasoning)]
        self._tokens += 1
        if answer.finish:
            self._reasoning_tokens += self._answers.pop(number).reasoning_tokens
            self._finish(number)
        full = answer.finish == "length" and answer.tokens != self._job.max_tokens
        return Delta(index, prompt.tokens, first, token, events, answer.finish, context_full=full)

    def _finish(self, number: int) -> None:
        del self._unfinished[number]
        self._supervisor.cancel(number)

    def _deliver(self, output: EngineOutput) -> None:
        if output.token:
            self._observe(output.request_id)
        lag = 2 if output.prompt_tokens else _STEPS_BEHIND
        behind = len(self._unread) > lag * len(self._unfinished)
        if behind and (self._backlog > MAX_BACKLOG or self._charge.allowance.overdrawn):
            self.cancel()
            self._unread.clear()
            self._count_backlog(-self._backlog)
            message = "The client stopped reading, so the answer was ended."
            output = EngineOutput(min(self._unfinished), failure=Failure("engine_error", message))
        self._unread.append(output)
        self._count_backlog(_entries(output))
        self._arrived.set()

    def _count_backlog(self, entries: int) -> None:
        self._backlog += entries
        self._charge.add(entries * _ENTRY_BYTES)

    def _observe(self, number: int) -> None:
        now = time.monotonic()
        if number in self._last_token:
            self._inter_token.observe(now - self._last_token[number])
        else:
            self.first_token_seconds = self.first_token_seconds or now - self._began
            self._first_token.observe(now - self._began)
        self._last_token[number] = now


def _entries(output: EngineOutput) -> int:
    tokens = [output.token] if output.token else output.prompt_tokens
    return sum(1 + len(token.alternatives) for token in tokens)
