"""From an HTTP request to its parsed body, its model and its pictures."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, TypeVar

from starlette.requests import Request

from launcher.engine.protocol.images import Pixels
from launcher.images.items import add_picture
from server.api.common.bodies import RoutedBody
from server.api.common.errors import ApiError
from server.api.common.image_parts import ImageParts
from server.api.common.options import GenerationBody
from server.api.common.transcript import NoVision
from server.http.payloads import PayloadFile
from server.http.request_memory import Reservation
from server.models.served_model import ServedModel
from server.requests.image_loader import Loaded, Source, locate
from server.requests.input_processor import InputProcessor

Body = TypeVar("Body", bound=RoutedBody)
T = TypeVar("T")

log = logging.getLogger("launcher")


@dataclass(frozen=True)
class _Unloaded:
    """A request whose pictures must be loaded before it can be prepared."""

    model: ServedModel
    sources: list[Source | str]
    cache_salt: str


@dataclass(frozen=True)
class Intake(Generic[Body, T]):
    """How one route turns a body into what it keeps. `parse` and `prepare` run on a thread.

    A body with pictures is parsed twice: to find them, and again once they are loaded. So it takes
    no memory while it waits for the decoder, and the tokenizer never waits for a picture.
    """

    parse: Callable[[bytes], tuple[Body, ServedModel]]
    prepare: Callable[[Body, ServedModel, Sequence[Pixels]], T]
    check_queue: Callable[[], None] = lambda: None  # raises, before a body is parsed in vain

    async def run(
        self,
        input_processor: InputProcessor,
        request: Request,
        reservation: Reservation,
        keeps_images: bool,
    ) -> T:
        """Receive and prepare a request. Its reservation holds its pictures."""
        with closing(PayloadFile()) as payloads:
            data = await input_processor.receive(
                request, reservation, payloads if keeps_images else None
            )
            with closing(data):
                self.check_queue()
                result = await input_processor.run(data, lambda text: self._first(text, payloads))
                if not isinstance(result, _Unloaded):
                    return result
                assert result.model.image_loader
                loaded = await result.model.image_loader.load(
                    result.sources, payloads, request.is_disconnected, result.cache_salt
                )
                payloads.close()
                return await input_processor.run(
                    data, lambda text: self._second(text, loaded, reservation.pictures)
                )

    def _first(self, data: bytes, payloads: PayloadFile) -> T | _Unloaded:
        body, model = self.parse(data)
        if model.image_loader and (parts := _image_parts(body, model)):
            sources = [locate(source, payloads) for source in parts.sources]
            cache_salt = body.cache_salt if isinstance(body, GenerationBody) else ""
            return _Unloaded(model, sources, cache_salt)
        try:
            return self.prepare(body, model, ())
        except NoVision as error:
            if reason := model.plan.fit.model_spec.vision_off_reason:
                message = f"{error} Its vision is off: {reason.rstrip('.')}."
                raise ApiError(error.status, error.code, message, error.param) from None
            raise

    def _second(self, data: bytes, loaded: Sequence[Loaded], pictures: list[Pixels]) -> T:
        body, model = self.parse(data)
        causes = _image_parts(body, model).replace(
            [item if isinstance(item, str) else add_picture(pictures, item) for item in loaded]
        )
        prepared = self.prepare(body, model, pictures)
        if causes:
            log.warning(
                "Warning: the model sees a line of text in place of %d of a request's images. "
                "The last was left out because %s",
                len(causes),
                causes[-1],
            )
        return prepared


def _image_parts(body: RoutedBody, model: ServedModel) -> ImageParts:
    return ImageParts(body.contents(), model.plan.settings.media.max_images)
