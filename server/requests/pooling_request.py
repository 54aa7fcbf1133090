"""Taking a request's texts through a pooling engine, a few at a time.

The tokens wait in a stash and the answer grows in a spool, and both move to disk when they are
large. The engine holds two parts of the request at once, so memory does not grow with the texts.
"""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from launcher.engine.protocol.request import EngineOutput, PoolingParams, Request
from launcher.settings.sizes import KIB, MIB
from launcher.text.pooling_processor import PoolingProcessor, TextTooLong
from launcher.text.prompt import BadPrompt
from server.api.common.encoding import GrowingList, Json
from server.api.common.errors import ApiError, invalid
from server.api.common.writer import Usage
from server.api.pooling import PoolingBody, PoolingWriter
from server.http.request_memory import STASH_BYTES, Reservation, Stash, size_of
from server.models.served_model import ServedModel

_PARTS_IN_FLIGHT = 2  # so that the engine has texts while a part's outputs are encoded
_COPIES = 3  # of a part: ours, the one on its way, and the engine's
_MAX_PART_BYTES = 2 * MIB
_PARTS_IN_QUEUE = 64  # a part takes at most this fraction of the queue's memory
_TEXT_BYTES = 128  # the engine's objects for one text, for each of the copies
_REQUEST_BYTES = 6 * KIB
_ITEM_BYTES = 4  # of a token, and of one number of an output
_OUTPUTS_AT_ONCE = 16  # encoded before other requests get a turn on the event loop

_request_ids = count()


@dataclass(frozen=True)
class PreparedTexts:
    """A validated, tokenized pooling request. The parsed body is dropped."""

    stash: Stash  # it starts with all texts' tokens
    params: PoolingParams  # with the lengths of all texts
    writer: PoolingWriter
    part_bytes: int  # the size of one engine request with its outputs, unless one text is larger

    @classmethod
    def of(
        cls, body: PoolingBody, processor: PoolingProcessor, max_model_len: int, queue_bytes: int
    ) -> "PreparedTexts":
        """Tokenize a body's texts, or raise ApiError if one is invalid or too long."""
        stash = Stash()
        try:
            limit = body.limit(max_model_len)
            output_size = body.output_size(processor)
            frame = body.frame(processor, limit)
            lengths = array("i")
            for tokens in processor.encode(body.texts, frame, limit):
                stash.append(tokens.tobytes())
                lengths.append(len(tokens))
            params = PoolingParams(lengths, output_size, frame.prefix_len, processor.label_tokens)
            part_bytes = min(queue_bytes // _PARTS_IN_QUEUE, _MAX_PART_BYTES)
            return cls(stash, params, body.writer(stash), part_bytes)
        except BadPrompt as error:
            stash.close()
            if isinstance(error, TextTooLong):
                raise ApiError(400, "context_length_exceeded", str(error), error.field) from None
            raise invalid(str(error), error.field) from None

    @property
    def bytes(self) -> int:
        """The most memory that it holds in the server and the engine, apart from its answer."""
        lengths = self.params.lengths
        largest_part = max(self.part_bytes, self._text_bytes(max(lengths)))
        total_bytes = sum(map(self._text_bytes, lengths))
        in_flight_bytes = min(_PARTS_IN_FLIGHT * largest_part, total_bytes)
        kept_bytes = min(self.stash.size, STASH_BYTES) + size_of([lengths, self.writer])
        return _REQUEST_BYTES + kept_bytes + _COPIES * in_flight_bytes

    def parts(self) -> Iterator[tuple["array[int]", PoolingParams]]:
        """Yield the tokens and the parameters of each engine request, in the texts' order."""
        params = self.params
        start = 0
        offset = 0
        while start < len(params.lengths):
            stop = start + 1
            size_bytes = self._text_bytes(params.lengths[start])
            while stop < len(params.lengths):
                size_bytes += self._text_bytes(params.lengths[stop])
                if size_bytes > self.part_bytes:
                    break
                stop += 1
            lengths = params.lengths[start:stop]
            end = offset + _ITEM_BYTES * sum(lengths)
            yield array("i", self.stash.read(offset, end)), params._replace(lengths=lengths)
            start = stop
            offset = end

    def _text_bytes(self, length: int) -> int:
        return _ITEM_BYTES * (length + self.params.dimensions) + _TEXT_BYTES


class PoolingOutputProcessor:
    """Follows one HTTP request through a pooling engine, and gathers its answer."""

    def __init__(
        self, prepared: PreparedTexts, model: ServedModel, reservation: Reservation
    ) -> None:
        self.done = False
        self.first_token_seconds: float | None = None  # until the first part's outputs came
        self._prepared = prepared
        self._model = model
        self._answer = GrowingList(reservation)
        self._in_flight: deque[tuple[int, asyncio.Future[EngineOutput]]] = deque()
        self._num_outputs = 0

    @property
    def usage(self) -> Usage:
        return Usage(sum(self._prepared.params.lengths), cached=0, completion=0, reasoning=0)

    async def run(self) -> Json:
        """Run every text, and return the response. If this ends early, the rest is cancelled."""
        began = time.monotonic()
        group = next(_request_ids)
        parts = self._prepared.parts()
        try:
            for _ in range(_PARTS_IN_FLIGHT):
                self._submit_next(parts, group)
            while self._in_flight:
                output = await self._in_flight[0][1]
                self._in_flight.popleft()
                if output.failure:
                    raise ApiError.of(output.failure)
                self.first_token_seconds = self.first_token_seconds or time.monotonic() - began
                self._submit_next(parts, group)
                await self._write(output.pooled)
        finally:
            for request_id, _ in self._in_flight:
                self._model.engine_client.cancel(request_id)
        writer = self._prepared.writer
        writer.finish(self._answer)
        self.done = True
        return writer.response(self._answer, self._model.name, self.usage.prompt)

    def _submit_next(self, parts: Iterator[tuple["array[int]", PoolingParams]], group: int) -> None:
        if not (part := next(parts, None)):
            return
        tokens, params = part
        request = Request(next(_request_ids), tokens, group=group, pooling=params)
        result: asyncio.Future[EngineOutput] = asyncio.get_running_loop().create_future()

        def deliver(output: EngineOutput) -> None:
            if not result.cancelled():
                result.set_result(output)

        self._in_flight.append((request.id, result))
        self._model.engine_client.submit([request], deliver)

    async def _write(self, pooled: bytes) -> None:
        rows = np.frombuffer(pooled, np.float32).reshape(-1, self._prepared.params.dimensions)
        for row in rows:
            self._prepared.writer.add(self._num_outputs, row, self._answer)
            self._num_outputs += 1
            if self._num_outputs % _OUTPUTS_AT_ONCE == 0:
                await asyncio.sleep(0)
