"""Loading a request's pictures from their sources, off the event loop and one at a time."""

import asyncio
import hashlib
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from starlette.requests import ClientDisconnect

from launcher.engine.protocol.images import Pixels
from launcher.images.encoded import BadImage, check_file_size, decode_base64
from launcher.images.store import PixelStore
from launcher.ipc.heap import trim_heap
from launcher.memory.image_decoding import DecodeLimits
from server.api.common.media import MAX_MEDIA_BYTES
from server.http.payloads import Payload, PayloadFile
from server.http.request_memory import disk_errors

FETCH_SECONDS = 20  # for all URLs of a request together
_MAX_FETCHES = 8
_MAX_URL_CHARACTERS = 8192
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_INLINE = re.compile(r"data:|[A-Za-z0-9+/=_\-\s]+\Z", re.IGNORECASE)

Loaded = Pixels | str  # a picture, or why it cannot be used


class Source(NamedTuple):
    """Where a request's file has a picture's base64 text, or its URL."""

    payload: Payload
    is_url: bool = False


def locate(text: str, file: PayloadFile) -> Source | str:
    """Return the source that an image part names, or why it is none.

    What is still in the body moves to the file, so that a request holds no memory while it waits.
    """
    if payload := Payload.from_reference(text):
        return Source(payload)
    if _WEB_URL.match(text) and len(text) <= _MAX_URL_CHARACTERS:
        return Source(file.append(text.strip().encode()), is_url=True)
    if _INLINE.match(text):
        return Source(file.append(json.dumps(text)[1:-1].encode()))
    return (
        "it has neither data nor a web address. This server opens no path and stores no files, so "
        "send it as data:image/png;base64,..."
    )


@dataclass
class _Job:
    """The loading of one request's pictures."""

    file: PayloadFile
    client_left: Callable[[], Awaitable[bool]]
    cache_salt: str
    fetch_seconds: float  # the time left for its downloads


class ImageLoader:
    """Loads the pictures of one model's requests.

    All models share the thread that decodes, since the ledger has room for one picture. Another
    thread finds known pictures by their hash, so an agent's history never waits for a decoder.
    """

    _decoder = ThreadPoolExecutor(1, "image-decoder")
    _hasher = ThreadPoolExecutor(1, "image-hasher")

    def __init__(self, limits: DecodeLimits, allowed_hosts: Sequence[str]) -> None:
        self.store = PixelStore()
        self._limits = limits
        self._allowed_hosts = allowed_hosts
        self._fetches = asyncio.Semaphore(_MAX_FETCHES)

    async def load(
        self,
        sources: Sequence[Source | str],
        file: PayloadFile,
        client_left: Callable[[], Awaitable[bool]],
        cache_salt: str,
    ) -> list[Loaded]:
        """Return each source's picture, or why it cannot be used.

        Each salt decodes a file anew, or the time saved would show that another client had sent it.
        """
        job = _Job(file, client_left, cache_salt, FETCH_SECONDS)
        pictures: list[Loaded] = []
        for source in sources:
            try:
                pictures.append(source if isinstance(source, str) else await self._one(source, job))
            except BadImage as error:
                pictures.append(error.cause)
        return pictures

    async def _one(self, source: Source, job: _Job) -> Loaded:
        loop = asyncio.get_running_loop()
        file = job.file
        payload = await self._download(source.payload, job) if source.is_url else source.payload

        def find() -> tuple[bytes, Pixels | None]:
            digest = hashlib.sha256(json.dumps([job.cache_salt, source.is_url]).encode())
            for piece in file.pieces(payload):
                digest.update(piece)
            return digest.digest(), self.store.get(digest.digest())

        def read() -> bytes:
            if source.is_url:
                return file.read(*payload)
            least_bytes = (payload.end - payload.start) * 2 // 3  # allows for line breaks
            check_file_size(least_bytes, self._limits)
            return decode_base64(file.text_pieces(payload))

        key, pixels = await loop.run_in_executor(self._hasher, find)
        if pixels:
            return pixels
        if await job.client_left():
            raise ClientDisconnect
        return await loop.run_in_executor(self._decoder, self._decode, key, read)

    def _decode(self, key: bytes, read: Callable[[], bytes]) -> Loaded:
        """Decode and store a picture. A fault is returned, since its traceback holds the canvas."""
        from launcher.images.decoding import decode  # Pillow is optional

        try:
            if known := self.store.get(key):  # another request had it too
                return known
            pixels = decode(read(), self._limits)
            with disk_errors():
                return self.store.add(key, pixels)
        except BadImage as error:
            return error.cause
        finally:
            trim_heap()

    async def _download(self, url: Payload, job: _Job) -> Payload:
        """Fetch a URL into the request's file, within the limits on size and time."""
        from server.requests.image_fetcher import fetch

        start = job.file.size
        began = time.monotonic()
        pieces = fetch(job.file.read(*url).decode(), self._allowed_hosts)
        try:
            async with asyncio.timeout(job.fetch_seconds), self._fetches, aclosing(pieces):
                async for piece in pieces:
                    check_file_size(job.file.size - start + len(piece), self._limits)
                    if job.file.append(piece).end > MAX_MEDIA_BYTES:
                        raise BadImage("the request's images are too large together. Send fewer.")
        except TimeoutError:
            cause = f"fetching the request's images took over {FETCH_SECONDS} s."
            raise BadImage(f"{cause} Send them as data URLs.") from None
        finally:
            job.fetch_seconds -= time.monotonic() - began
        return Payload(start, job.file.size)
