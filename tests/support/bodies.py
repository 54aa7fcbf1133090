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


CAPACITY = SimpleNamespace(max_model_len=LIMITS.context, refusal=_refusal)


def prepare(processor, route, **fields):
    return PreparedRequest.of(parse_body(route, **fields), processor, CAPACITY)


def answer(processor, route, text, **fields):
    """Return the response's body, where the engine writes `text` as far as its limits allow."""
    tokens = [*encode(processor, text), processor.tokenizer.eos_token_id]
    sent = []

    def submit(requests, deliver):
        (request,) = requests
        limit = min(request.max_tokens or LIMITS.context, LIMITS.context - len(request.prompt))
        for count, token in enumerate(tokens[:limit], 1):
            finish = "stop" if count == len(tokens) else "length" if count == limit else None
            deliver(EngineOutput(request.id, Token(token), finish))

    async def send(message):
        sent.append(message.get("body", b""))

    prepared = prepare(processor, route, **fields)
    model = Mock(processor=processor)
    model.engine_client.submit = submit
    reservation = Reservation(QueueMemory(2**24))
    output_processor = OutputProcessor(prepared, model, Mock(), reservation)
    writer = prepared.writer(WriterContext("model", processor, reservation, prepared.stream))
    asyncio.run(
        ResponseSender({}, asyncio.Event().wait, send).answer(
            output_processor, writer, prepared.stream
        )
    )
    return b"".join(sent).decode()
