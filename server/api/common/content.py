"""Converting a message's content parts to text. Media is replaced by a line that says so."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError

from server.api.common.encoding import Json

PARAGRAPH = "\n\n"
IMAGE_TYPES = {"image", "image_url", "input_image", "computer_screenshot"}
# The type of an image part once it is loaded for a model that sees. Its `text` is the picture's
# mark, or else a note, and `fault` then says why the picture cannot be used.
PICTURE = "loaded picture"

_TEXT_TYPES = {"text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"}
_OTHER_READABLE_TYPES = {"search_result", "thinking", "redacted_thinking", "compaction", "fallback"}
_MEDIA_TYPES = {
    "An image": IMAGE_TYPES,
    "Audio": {"audio", "audio_url", "input_audio"},
    "A video": {"video", "video_url", "input_video", "input_video_reference"},
    "A file": {"document", "file", "input_file", "container_upload"},
}
_MEDIA_FIELDS = {"frames": "A video", "audio": "Audio"}
# Fields that mean nothing to a model. Some change from one request to the next.
_BOOKKEEPING = {
    *("type", "id", "call_id", "tool_use_id", "caller", "signature", "fingerprint"),
    *("cache_control", "prompt_cache_breakpoint", "citations"),
}
_TEXT_FILE = re.compile(r"data:text/[^,]*;base64,")


def _check_part(part: Json) -> Json:
    if not isinstance(part.get("type"), str):
        raise PydanticCustomError("bad_part", "A part needs a `type`")
    if part["type"] in _TEXT_TYPES and _plain_text(part) is None:
        raise PydanticCustomError("bad_part", "A text part needs `text`")
    return part


Part = Annotated[dict[str, Any], AfterValidator(_check_part)]


def text_of(content: str | Sequence[Json], between: str = "") -> str:
    """Join the text of these parts. A part that is not plain text gets lines of its own.

    Nothing is put beside a picture, since the chat template frames it.
    """
    if isinstance(content, str):
        return content
    pieces: list[str] = []
    after_block = False
    after_picture = False
    for part in content:
        is_block = part["type"] not in _TEXT_TYPES
        is_picture = part["type"] == PICTURE and "fault" not in part
        if pieces and not (is_picture or after_picture):
            pieces.append(between or ("\n" if is_block or after_block else ""))
        pieces.append(describe(part))
        after_block = is_block
        after_picture = is_picture
    return "".join(pieces)


def unreadable_part(parts: Sequence[Json]) -> Json | None:
    """Return the first part that is unknown, or that holds media which the model cannot read."""
    for part in parts:
        kind: str = part["type"]
        is_known = kind in _TEXT_TYPES or kind in _OTHER_READABLE_TYPES or "tool" in kind
        is_picture = kind == PICTURE and "fault" not in part
        if not (is_known or is_picture) and _file_content(part) is None:
            return part
    return None


def describe(value: object) -> str:
    """Write any part, item or result as lines of text, whether or not its type is known."""
    return "\n".join(_lines(value))


def meaningful_fields(value: Json) -> Json:
    """Return an object without its empty fields and its bookkeeping fields, such as ids."""
    return {
        name: field
        for name, field in value.items()
        if name not in _BOOKKEEPING and field not in (None, "", [], {})
    }


def left_out(what: str) -> str:
    """Return the line that replaces content which the model cannot read."""
    reason = "this model can read only text" if what == "An image" else "it cannot be read"
    return f"[{what} was left out here, because {reason}.]"


def _lines(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for element in value:
            yield from _lines(element)
    elif isinstance(value, dict):
        yield from _object_lines(value)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)


def _object_lines(value: Json) -> Iterator[str]:
    """Yield the lines for one part: its text, its file's text, or else its fields by name."""
    kind = value["type"] if isinstance(value.get("type"), str) else ""
    media = next((what for what, types in _MEDIA_TYPES.items() if kind in types), None)
    if (kind in _TEXT_TYPES or kind == PICTURE) and (text := _plain_text(value)) is not None:
        yield text
    elif media:
        file = _object_field(value, "file") or value
        yield from _lines([file.get("title"), file.get("filename"), file.get("context")])
        content = _file_content(value)
        yield from _lines(left_out(media) if content is None else content)
    else:
        if kind:
            yield f"[{kind}]"
        for name, field in meaningful_fields(value).items():
            if what := _unreadable_field(value, name):
                yield left_out(what)
            elif isinstance(field, list | dict):
                yield f"{name}:"
                yield from _lines(field)
            else:
                yield f"{name}: {describe(field)}"


def _unreadable_field(value: Json, name: str) -> str | None:
    """Return what kind of unreadable content a field holds, or None if it is readable."""
    if name.startswith("encrypted_") or value.get("type") == "redacted_thinking":
        return "Encrypted content"
    if name == "result" and value.get("type") == "image_generation_call":
        return "An image"
    if name == "content" and value.get("file_type") in ("image", "pdf"):
        return "A file"
    return _MEDIA_FIELDS.get(name)


def _plain_text(part: Json) -> str | None:
    text = part.get("text", part.get("refusal"))
    return text if isinstance(text, str) else None


def _file_content(part: Json) -> object:
    """Return the text or the parts of a file that is made of text, and else None."""
    source = _object_field(part, "source")
    if source.get("type") in ("text", "content"):
        return source.get("data", source.get("content"))
    url = (_object_field(part, "file") or part).get("file_data")
    if not isinstance(url, str) or not (prefix := _TEXT_FILE.match(url)):
        return None
    try:
        return base64.b64decode(url[prefix.end() :]).decode()
    except ValueError:
        return None


def _object_field(value: Json, name: str) -> Json:
    field = value.get(name)
    return field if isinstance(field, dict) else {}
