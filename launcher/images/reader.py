"""Reading the pictures that a program gives to the Python API."""

import hashlib
import os

from launcher.engine.protocol.images import Pixels
from launcher.images.encoded import BadImage, decode_base64
from launcher.images.store import PixelStore
from launcher.memory.image_decoding import DecodeLimits
from launcher.memory.model_spec import ModelSpec
from launcher.settings.schema import MediaSettings

ImageSource = str | os.PathLike[str] | bytes  # a path, or a file's bytes


def read_data_url(url: str) -> bytes:
    """Return the file in a message's image part. Such a part never names a path or a host."""
    if url[:5].lower() != "data:":
        raise BadImage("a message takes only a data URL. Pass a file as `images`.")
    return decode_base64([url.encode(errors="replace")])


class ImageReader:
    """Decodes one model's pictures in the caller's thread, each file once."""

    def __init__(self, model_spec: ModelSpec, settings: MediaSettings) -> None:
        self._model_spec = model_spec
        self._settings = settings
        self._store = PixelStore() if model_spec.vision else None

    def check_count(self, num_images: int) -> None:
        if num_images > (limit := self._settings.max_images):
            raise BadImage(f"a request may have {limit} images (media.max_images). Send fewer.")

    def read(self, source: ImageSource) -> Pixels:
        """Return a picture's pixels, or raise BadImage, which names its path if it has one."""
        name = "image" if isinstance(source, bytes) else os.fspath(source)[:200]
        try:
            return self._read(source)
        except BadImage as error:
            raise BadImage(error.cause, name) from None
        except OSError as error:
            raise BadImage(f"{error.strerror}.", name) from None

    def _read(self, source: ImageSource) -> Pixels:
        vision = self._model_spec.vision
        if not (vision and self._store):
            reason = self._model_spec.vision_off_reason
            raise BadImage(
                f"vision is off: {reason.rstrip('.')}."
                if reason
                else "this model can read only text."
            )
        from launcher.images.decoding import decode  # Pillow is optional

        limits = DecodeLimits.of(vision, self._settings.decode_memory or 0)
        if not isinstance(source, bytes):
            with open(source, "rb") as file:
                source = file.read(limits.file_bytes + 1)
        key = hashlib.sha256(source).digest()
        return self._store.get(key) or self._store.add(key, decode(source, limits))
