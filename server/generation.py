"""One HTTP request's choices, on their way through the engine."""

import asyncio
import time
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from launcher.engine.protocol.request import Failure, Output, Request, Token
from launcher.text.answer import Answer
from launcher.text.codec import Codec
from launcher.text.conversation import Message
from launcher.text.events import Arguments, CallBegun, Event, gather
from server.errors import ApiError
from server.intake import Job
from server.metrics import Metrics
from server.supervisor import Supervisor, Ticket

MAX_BACKLOG = 16_384  # tokens and alternatives that wait for a reader that has stopped

_serial = count()


@dataclass(frozen=True)
class Step:
    """What one token added to one choice."""

    index: int
    token: Token
    delta: Message
    finish: str | None


class Generation:
    def __init__(self, job: Job, codec: Codec, supervisor: Supervisor, metrics: Metrics) -> None:
        self.job, self._supervisor, self._metrics = job, supervisor, metrics
        self.prompts = [prompt for prompt in job.prompts for _ in range(job.n)]
        self.answers = [Answer(codec, prompt, job.stop) for prompt in self.prompts]
        self.first_token_seconds: float | None = None
        self._index = {next(_serial): index for index in range(len(self.answers))}
        self._cached = [0] * len(self.answers)
        self._began = time.monotonic()
        self._last_token: dict[int, float] = {}
        self._unread: list[Output] = []
        self._held: dict[int, list[Event]] = {}  # until a call is whole
        self._arrived = asyncio.Event()

    @property
    def done(self) -> bool:
        return all(answer.finish for answer in self.answers)

    @property
    def held(self) -> bool:
        return not self._supervisor.stats.held.isdisjoint(self._index)

    @property
    def usage(self) -> dict[str, Any]:
        prompt = sum(len(prompt.tokens) for prompt in self.job.prompts)
        completion = sum(answer.tokens for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached[:: self.job.n])},
        }

    def start(self) -> None:
        job = self.job
        for number, index in self._index.items():
            prompt = self.prompts[index]
            sampling = replace(job.sampling, seed=job.sampling.seed + (index << 64))
            request = Request(
                number, prompt.tokens, job.max_tokens, sampling, job.stop_tokens, prompt.boundaries
            )
            self._supervisor.submit(Ticket(request, self._deliver))

    def cancel(self) -> None:
        for number in self._index:
            self._supervisor.cancel(number)

    async def steps(self, timeout: float | None = None) -> list[Step]:
        """All that has come since the last call; empty if nothing comes in time."""
        try:
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        except TimeoutError:
            return []
        self._arrived.clear()
        outputs, self._unread = self._unread, []
        steps = []
        for output in outputs:
            index = self._index[output.request_id]
            answer = self.answers[index]
            if answer.finish:
                continue
            if output.failure:
                raise ApiError.of(output.failure)
            assert output.token
            self._cached[index] = output.cached_tokens
            events = self._held.pop(index, []) + answer.feed(output.token.id, output.finish)
            if events and isinstance(events[-1], CallBegun | Arguments):
                self._held[index], events = events, []
            delta = gather(events)
            steps.append(Step(index, output.token, delta, answer.finish))
            if answer.finish:
                self._supervisor.cancel(output.request_id)
        return steps

    def _deliver(self, output: Output) -> None:
        if output.token:
            self._observe(output.request_id)
        if len(self._unread) * (1 + (self.job.sampling.logprobs or 0)) > MAX_BACKLOG:
            self.cancel()
            failure = Failure(
                "engine_error", "The client stopped reading, so the answer was ended."
            )
            output, self._unread = Output(output.request_id, failure=failure), []
        self._unread.append(output)
        self._arrived.set()

    def _observe(self, number: int) -> None:
        now = time.monotonic()
        if number in self._last_token:
            self._metrics.inter_token.observe(now - self._last_token[number])
        else:
            self.first_token_seconds = self.first_token_seconds or now - self._began
            self._metrics.first_token.observe(now - self._began)
        self._last_token[number] = now
