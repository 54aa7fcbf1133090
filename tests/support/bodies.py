"""Taking a request's body through the server's own code, with no server process or engine."""

import json
from types import SimpleNamespace

from server.api.bodies import Limits, parse
from server.api.routes import GENERATING, QUERYING
from server.job import Job

CHAT, COMPLETIONS, RESPONSES, MESSAGES = GENERATING
HELLO = [{"role": "user", "content": "Hi"}]
LIMITS = Limits(context=4096, body_bytes=2**22)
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


def make_job(codec, route, **fields):
    room = SimpleNamespace(context=LIMITS.context, refusal=lambda *lengths: None)
    return Job.of(parse_body(route, **fields), codec, room)
