"""Taking a request's body through the server's own code, with no server process or engine."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import Mock

from launcher.engine.protocol.request import EngineOutput, Failure, Token
from server.api.common.bodies import BodyLimits, parse
from server.api.common.writer import WriterContext
from server.api.routes import GENERATING, QUERYING
from server.http.request_memory import QueueMemory, Reservation
from server.requests.output_processor import OutputProcessor
from server.requests.prepared_request import PreparedRequest
from server.requests.response import ResponseSender
from tests.support.chat import encode

CHAT, COMPLETIONS, RESPONSES, MESSAGES = GENERATING
HELLO = [{"role": "user", "content": "Hi"}]
LIMITS = BodyLimits(context=4096, body_bytes=2**22)
_PROMPTS = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": HELLO},
    MESSAGES: {"messages": HELLO},
}


def parse_body(route, **fields):
    """Parse a body of these fields. A short prompt is added if they have none."""
    data = json.dumps(_PROMPTS.get(route, {}) | fields).encode()
    return parse((GENERATING | QUERYING)[route], data, LIMITS)


def _refusal(prompt_tokens, max_tokens):
    if prompt_tokens >= LIMITS.context:
        return Failure("context_length_exceeded", "prompt is too long")
    return None


ROOM = SimpleNamespace(context=LIMITS.context, refusal=_refusal)


def make_job(codec, route, **fields):
    return PreparedRequest.of(parse_body(route, **fields), codec, ROOM)


def answer(codec, route, text, **fields):
    """Return the response's body, where the engine writes `text` as far as its limits allow."""
    tokens = [*encode(codec, text), codec.tokenizer.eos_token_id]
    sent = []

    def submit(requests, deliver):
        (request,) = requests
        limit = min(request.max_tokens or LIMITS.context, LIMITS.context - len(request.prompt))
        for count, token in enumerate(tokens[:limit], 1):
            finish = "stop" if count == len(tokens) else "length" if count == limit else None
            deliver(EngineOutput(request.id, Token(token), finish))

    async def send(message):
        sent.append(message.get("body", b""))

    job = make_job(codec, route, **fields)
    model = Mock(codec=codec)
    model.supervisor.submit = submit
    charge = Reservation(QueueMemory(2**24))
    generation = OutputProcessor(job, model, Mock(), charge)
    writer = job.writer(WriterContext("model", codec, charge, job.stream))
    asyncio.run(
        ResponseSender({}, asyncio.Event().wait, send).answer(generation, writer, job.stream)
    )
    return b"".join(sent).decode()
