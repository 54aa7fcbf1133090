"""Reading a body and making a checked job of it, in bounded memory and off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from starlette.requests import Request

from launcher.engine.execution.process_setup import trim_heap
from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.request import Sampling
from launcher.text.codec import Codec
from launcher.text.prompt import BadPrompt, Prompt, PromptTooLong
from server import schemas
from server.errors import ApiError, invalid
from server.schemas import Body, ChatBody, CompletionBody

SMALL_BODY_BYTES = 64 * 1024
UPLOAD_SECONDS = 120
_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "seed"} | {
    f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")
}


@dataclass(frozen=True)
class Job:
    """What is kept of a request while it waits and runs. It holds tokens, and no text."""

    chat: bool
    prompts: list[Prompt]
    n: int
    sampling: Sampling
    max_tokens: int | None
    stop: list[str]
    stop_tokens: frozenset[int]
    stream: bool
    include_usage: bool
    echo: bool


class Intake:
    def __init__(self, codec: Codec, max_body_bytes: int) -> None:
        self._codec, self._max_body_bytes = codec, max_body_bytes
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def read(self, request: Request, kind: type[Body], room: Room) -> Job:
        """Large bodies wait on disk, so that only the one being tokenized is in memory."""
        with SpooledTemporaryFile(SMALL_BODY_BYTES) as spool:
            await self._receive(request, spool)
            loop, large = asyncio.get_running_loop(), spool.tell() > SMALL_BODY_BYTES
            try:
                return await loop.run_in_executor(self._thread, self._prepare, kind, spool, room)
            finally:
                if large:
                    self._thread.submit(trim_heap)

    async def _receive(self, request: Request, spool: IO[bytes]) -> None:
        def check(size: int) -> None:
            if size > self._max_body_bytes:
                message = f"The body is over {self._max_body_bytes} bytes (server.max_body)."
                raise ApiError(413, "body_too_large", f"{message} Send less.")

        check(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    check(spool.tell() + len(chunk))
                    spool.write(chunk)
        except TimeoutError:
            raise ApiError(408, "timeout", f"The body took over {UPLOAD_SECONDS} s.") from None

    def _prepare(self, kind: type[Body], spool: IO[bytes], room: Room) -> Job:
        spool.seek(0)
        data = spool.read()
        _refuse_wide_json(data, room.context)
        body = schemas.parse(kind, data)
        max_tokens = body.max_completion_tokens or body.max_tokens
        try:
            prompts = self._prompts(body, room.context)
            lengths = [len(prompt.tokens) for prompt in prompts]
        except PromptTooLong as error:
            lengths = [error.tokens]
        except BadPrompt as error:
            raise invalid(str(error), "messages" if kind is ChatBody else "prompt") from None
        if refusal := room.refusal(max(lengths), max_tokens):
            raise ApiError.of(refusal)
        return Job(
            chat=isinstance(body, ChatBody),
            prompts=prompts,
            n=body.n,
            sampling=self._sampling(body),
            max_tokens=max_tokens,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop,
            stop_tokens=frozenset() if body.ignore_eos else self._codec.stop_tokens,
            stream=body.stream,
            include_usage=body.stream_options.include_usage,
            echo=isinstance(body, CompletionBody) and body.echo,
        )

    def _prompts(self, body: Any, context: int) -> list[Prompt]:
        codec = self._codec
        if isinstance(body, ChatBody):
            return [codec.encode_chat(body.translate(), context)]
        single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        given = [body.prompt] if single else body.prompt
        if len(given) * body.n > schemas.MAX_CHOICES:
            raise BadPrompt(f"Prompts times n may be at most {schemas.MAX_CHOICES}.")
        return [
            codec.encode_text(each, context)
            if isinstance(each, str)
            else Prompt(codec.checked(each))
            for each in given
        ]

    def _sampling(self, body: Any) -> Sampling:
        bias = {int(token): value for token, value in body.logit_bias.items()}
        try:
            self._codec.checked([0, *bias])
        except BadPrompt as error:
            raise invalid(f"logit_bias: {error}", "logit_bias") from None
        logprobs = body.logprobs
        if isinstance(body, ChatBody):
            logprobs = (body.top_logprobs or 0) if body.logprobs else None
        options = body.model_dump(include=_SAMPLING_FIELDS)
        defaults = self._codec.sampling_defaults
        return Sampling.over(defaults, **options, logit_bias=bias, logprobs=logprobs)


def _refuse_wide_json(data: bytes, context: int) -> None:
    """A few megabytes of `[[],[],...]` would take a hundred as Python objects."""
    marks = sum(map(data.count, (b",", b"[", b"{")))
    if marks > 4 * context + 50_000:
        message = (
            f"The body has {marks} commas and brackets, far more than a request can have within "
            f"the maximum context length of {context} tokens. Send less."
        )
        raise ApiError(400, "context_length_exceeded", message)
