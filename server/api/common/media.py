"""Taking the payloads of images, audio and files out of a body while it arrives.

An agent sends every screenshot that it has read with each later request. Those bytes are never
held in memory, and do not count towards `server.max_body`. They go to a temporary file if a model
of the server sees images, and are dropped otherwise.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from launcher.settings.sizes import KIB, MIB
from server.api.common.errors import ApiError
from server.http.payloads import Payload, PayloadFile

MAX_MEDIA_BYTES = 256 * MIB  # that one body may carry, beyond server.max_body

_REPLACEMENT = b"[encoded data, left out]"
_HEAD_BYTES = 64  # of a string: enough for any key that matters, and to recognise a payload
_MAX_DEPTH = 12  # no protocol nests a part deeper
_MAX_MARKS = 300_000  # far more than a real history has; the rest of such a body is left alone
_MARKS_AT_ONCE = 2000  # a few milliseconds of the event loop
_PIECE_BYTES = 8 * KIB

# The keys that lead from the body to a part. Anything under another key, such as a call's
# arguments or a schema, is the client's own data, and is passed on as it is.
_HISTORY_KEYS = {b"messages", b"input"}
_PART_KEYS = {
    *(b"content", b"output", b"outputs", b"source"),
    *(b"image_url", b"video_url", b"audio_url", b"input_audio", b"file", b"frames", b"audio"),
}
_URL_KEYS = {b"url", b"image_url", b"video_url", b"audio_url", b"file_data"}
_BINARY_TYPES = {b"base64", b"image", b"audio", b"image_generation_call"}
_BINARY_URL = re.compile(rb"data:(?!text)")
# How PNG, JPEG, GIF, RIFF and PDF begin in base64, and then nothing but base64.
_BINARY_FILE = re.compile(rb"(iVBORw0KGgo|\\?/9j\\?/|R0lGOD|UklGR|JVBERi)[A-Za-z0-9+/=\\]*\Z")

_STRING_TEXT = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_BRACKET_OR_QUOTE = re.compile(rb'[\[\]{}"]')
_ANY_MARK = re.compile(rb'[\[\]{}":,]')


def _whole_values(depth: int) -> bytes:
    """Return a pattern for a run of JSON whose brackets all close, and nest at most this deep."""
    nested = rb"|[\[{]%s[\]}]" % _whole_values(depth - 1) if depth else b""
    return rb'(?:[^\[\]{}"]++|"%s"%s)*+' % (_STRING_TEXT.pattern, nested)


_WHOLE_VALUES = re.compile(_whole_values(8), re.DOTALL)  # passes over a schema in one step


async def without_media(
    chunks: AsyncIterator[bytes], payloads: PayloadFile | None = None
) -> AsyncIterator[bytes]:
    """Yield a body without its media payloads, pausing at times to let other requests run."""
    media = MediaFilter(payloads)
    dropped_bytes = 0
    marks_at_pause = 0
    async for chunk in chunks:
        for start in range(0, len(chunk), _PIECE_BYTES):
            piece = chunk[start : start + _PIECE_BYTES]
            kept = media.feed(piece)
            dropped_bytes += len(piece) - len(kept)
            if dropped_bytes > MAX_MEDIA_BYTES:
                message = f"The body has over {MAX_MEDIA_BYTES} bytes of images, audio and files."
                raise ApiError(413, "body_too_large", f"{message} Send less.")
            yield kept
            if media.marks - marks_at_pause > _MARKS_AT_ONCE:
                marks_at_pause = media.marks
                await asyncio.sleep(0)
    yield media.finish()


@dataclass(slots=True)
class _Container:
    """An open object or array on the way to a part."""

    name: bytes  # the key that it lies under
    is_object: bool
    key: bytes = b""  # the latest key; an array's elements take the array's name
    in_value: bool = False
    type: bytes = b""


class MediaFilter:
    """Tracks just enough of the JSON to know which strings are payloads. It validates nothing."""

    def __init__(self, payloads: PayloadFile | None = None) -> None:
        self._payloads = payloads
        self._payload_start = 0
        self.marks = 0  # the brackets, quotes, colons and commas that it has followed
        self._containers: list[_Container] = []
        self._foreign_depth = 0  # of the brackets that are open in the client's own data
        self._in_string = False
        self._dropping = False
        self._unread = b""

    def feed(self, chunk: bytes) -> bytes:
        """Return what is kept of the body's next bytes. A few may wait for the next call."""
        data = self._unread + chunk
        kept = bytearray()
        position = 0
        while position < len(data):
            scan = self._scan_string if self._in_string else self._scan_structure
            end = scan(data, position, kept)
            if end == position:
                break
            position = end
        self._unread = data[position:]
        return bytes(kept)

    def finish(self) -> bytes:
        """Return the bytes still held back. Only a body that ends inside a string has any."""
        return self._unread

    def _scan_string(self, data: bytes, start: int, kept: bytearray) -> int:
        """Keep or drop a string's bytes from `start`. Return the position reached."""
        end = _text_end(data, start, len(data))
        if not self._dropping:
            kept += data[start:end]
        elif self._payloads:
            self._payloads.append(data[start:end])
        if data[end : end + 1] != b'"':
            return end
        if self._dropping and self._payloads:
            kept += Payload(self._payload_start, self._payloads.size).reference
        kept += b'"'
        self._in_string = False
        return end + 1

    def _scan_structure(self, data: bytes, start: int, kept: bytearray) -> int:
        """Keep the bytes through the next punctuation mark. Return the position reached.

        At an opening quote, wait until enough of the string has arrived to tell if it is a payload.
        """
        in_object = self._containers and self._containers[-1].is_object and not self._foreign_depth
        skipped = _WHOLE_VALUES.match(data, start) if self._foreign_depth else None
        pattern = _ANY_MARK if in_object else _BRACKET_OR_QUOTE
        mark = pattern.search(data, skipped.end() if skipped else start)
        if not mark or self.marks > _MAX_MARKS:
            kept += data[start:]
            return len(data)
        self.marks += 1
        if mark[0] != b'"':
            self._follow(mark[0])
            kept += data[start : mark.end()]
            return mark.end()
        head_end = _text_end(data, mark.end(), mark.end() + _HEAD_BYTES)
        if data[head_end : head_end + 1] != b'"' and len(data) < mark.end() + _HEAD_BYTES:
            kept += data[start : mark.start()]
            return mark.start()
        self._in_string = True
        self._dropping = bool(in_object) and self._begins_payload(data[mark.end() : head_end])
        kept += data[start : mark.end()]
        if self._payloads:
            self._payload_start = self._payloads.size
        elif self._dropping:
            kept += _REPLACEMENT
        return mark.end()

    def _follow(self, mark: bytes) -> None:
        """Update the open containers for one bracket, colon or comma."""
        if mark in b":,":
            self._containers[-1].in_value = mark == b":"
        elif mark in b"[{":
            self._open(is_object=mark == b"{")
        elif self._foreign_depth:
            self._foreign_depth -= 1
        elif self._containers:
            self._containers.pop()

    def _open(self, is_object: bool) -> None:
        """Enter an object or array. Only one that may lead to a content part is tracked."""
        depth = len(self._containers)
        name = self._containers[-1].key if depth else b""
        in_array = depth and not self._containers[-1].is_object
        leads_to_part = (
            not depth or in_array or name in (_PART_KEYS if depth > 1 else _HISTORY_KEYS)
        )
        if self._foreign_depth or depth > _MAX_DEPTH or not leads_to_part:
            self._foreign_depth += 1
        else:
            self._containers.append(_Container(name, is_object, key=name))

    def _begins_payload(self, head: bytes) -> bool:
        """Note the string that begins with `head`, and return whether it is a payload."""
        container = self._containers[-1]
        if not container.in_value:
            container.key = head
        elif container.key == b"type":
            container.type = head
        elif container.key in _URL_KEYS:
            return bool(_BINARY_URL.match(head) or _BINARY_FILE.match(head))
        elif container.key in (b"data", b"result") and container.type != b"text":
            is_binary = container.type in _BINARY_TYPES or container.name == b"input_audio"
            return is_binary or bool(_BINARY_FILE.match(head))
        return False


def _text_end(data: bytes, start: int, limit: int) -> int:
    """Return where a string's text ends: at its closing quote, or before an escape that is cut."""
    match = _STRING_TEXT.match(data, start, limit)
    assert match  # it matches the empty text too
    return match.end()
