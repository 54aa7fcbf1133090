import asyncio
import json
import random

import pytest

from server.api.common.errors import ApiError
from server.api.common.media import MediaFilter, without_media
from tests.support.sdk_samples import PAYLOAD

URL = f"data:image/png;base64,{PAYLOAD}"
GONE = "[encoded data, left out]"


def history(payload, url):
    """Return a body with media at each place where a protocol has it."""
    image = {"type": "image", "source": {"data": payload, "type": "base64"}}
    parts = [
        image,
        {"type": "tool_result", "content": [image, {"type": "text", "text": 'a \\"} é'}]},
        {"type": "document", "source": {"type": "content", "content": [image]}},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": payload, "format": "wav"}},
        {"type": "file", "file": {"file_data": url}},
    ]
    items = [
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]},
        {"type": "computer_call_output", "output": {"image_url": url}},
        {"type": "image_generation_call", "result": payload},
    ]
    return {"tools": [{"a": [[1, "]"]]}], "messages": [{"content": parts}], "input": items}


def filtered(data, sizes):
    media = MediaFilter()
    kept = b""
    start = 0
    while start < len(data):
        end = start + sizes()
        kept += media.feed(data[start:end])
        start = end
    return kept + media.finish()


@pytest.mark.parametrize("largest", [1, 7, 100, 10**6])
@pytest.mark.parametrize("indent", [None, 2])
def test_payloads_are_dropped_wherever_the_chunks_end(largest, indent):
    data = json.dumps(history(PAYLOAD, URL), indent=indent).replace("/", "\\/").encode()
    rng = random.Random(largest)
    assert json.loads(filtered(data, lambda: rng.randint(1, largest))) == history(GONE, GONE)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": URL, "input": URL},
        {"messages": [{"content": URL}, {"content": [{"type": "text", "text": URL}]}]},
        {"messages": [{"content": json.dumps(history(PAYLOAD, URL))}]},
        {"messages": [{"content": [{"type": "tool_use", "input": history(PAYLOAD, URL)}]}]},
        {"messages": [{"content": [{"source": {"type": "text", "data": PAYLOAD}}]}]},
        {"messages": [{"content": [{"source": {"data": "ACGT" * 999, "type": "text"}}]}]},
        {"messages": [{"content": [{"source": {"data": "JVBERi begins a PDF", "type": "text"}}]}]},
        {"input": [{"content": [{"file_data": f"data:text/plain;base64,{PAYLOAD}"}]}]},
        {
            "tools": [{"parameters": {"default": {"url": URL}}}],
            "chat_template_kwargs": {"url": URL},
        },
    ],
)
def test_the_clients_own_text_and_data_stay(body):
    data = json.dumps(body).encode()
    assert filtered(data, lambda: 13) == data


def test_bytes_that_are_not_json_pass_unchanged():
    rng = random.Random(0)
    pieces = [*(bytes([mark]) for mark in b'{}[]":,\\ a\xff'), b'"messages"', b'"type"', b"x" * 70]
    for _ in range(500):
        data = b"".join(rng.choices(pieces, k=40))
        assert filtered(data, lambda: rng.randint(1, 30)) == data


def test_endless_media_is_refused(monkeypatch):
    monkeypatch.setattr("server.api.common.media.MAX_MEDIA_BYTES", 10**6)

    async def body():
        yield b'{"input": [{"output": [{"image_url": "data:image/png;base64,'
        while True:
            yield b"A" * 65_536

    async def read():
        return [kept async for kept in without_media(body())]

    with pytest.raises(ApiError, match="over 1000000 bytes of images"):
        asyncio.run(read())
