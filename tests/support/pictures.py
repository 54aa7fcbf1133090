"""Picture files, and the image parts of each protocol."""

import base64
import io

import numpy as np
from PIL import Image

from tests.support.bodies import CHAT, MESSAGES, RESPONSES


def noise(seed=0, size=(40, 24)):
    values = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(values)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_of(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(route, file):
    """Return the part for a file's bytes, or for a URL."""
    url = file if isinstance(file, str) else url_of(file)
    if route == MESSAGES:
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        source = inline if url.startswith("data:") else {"type": "url", "url": url}
        return {"type": "image", "source": source}
    if route == RESPONSES:
        return {"type": "input_image", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


def parts_of(route, *contents):
    """Return a part for each text, and for each file. A part stays as it is."""
    kind = "input_text" if route == RESPONSES else "text"
    return [
        {"type": kind, "text": content}
        if isinstance(content, str)
        else content
        if isinstance(content, dict)
        else image_part(route, content)
        for content in contents
    ]


def user(route, *contents):
    return {"role": "user", "content": parts_of(route, *contents)}


def tool_step(route, number, *contents):
    """Return the entries of one call and its result."""
    call_id = f"call{number}"
    parts = parts_of(route, *contents)
    function = {"name": "look", "arguments": "{}"}
    if route == CHAT:
        return [
            {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]},
            {"role": "tool", "tool_call_id": call_id, "content": parts},
        ]
    if route == RESPONSES:
        return [
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "call_id": call_id, "output": parts},
        ]
    result = {"type": "tool_result", "tool_use_id": call_id, "content": parts}
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "look"}]},
        {"role": "user", "content": [result]},
    ]


def body_of(route, *entries):
    return {"input" if route == RESPONSES else "messages": list(entries)}
