"""Decoding a picture with Pillow, upright and in RGB at the tower's size, in bounded memory.

The memory that a file needs is known from its header, so one that is too large is never decoded.
"""

import io
import struct
import warnings
from contextlib import closing
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from launcher.engine.protocol.images import Pixels
from launcher.images.encoded import BadImage, check_file_size
from launcher.memory.image_decoding import STRIPS_BYTES, DecodeLimits
from launcher.memory.image_layouts import Size
from launcher.settings.sizes import format_size

MAX_CANVAS_PIXELS = 128_000_000
MAX_SIDE = 65_535

_PIXEL_BYTES = 4  # as Pillow stores RGB
_WEBP_CANVASES = 5  # libwebp's two and its lossless buffer, Pillow's, and one between them
_STRIP_PIXELS = STRIPS_BYTES // (8 * _PIXEL_BYTES)  # converting a strip makes several copies
_CUT = "its file is cut short. Send the whole file."
_JPEG_END = b"\xff\xd9"
_JPEG_SCAN = b"\xff\xda"

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about a client's damaged EXIF


class _Orientation(NamedTuple):
    """What an EXIF orientation asks for, and where the upright picture's top is in the file's."""

    transpose: Image.Transpose | None = None
    swaps_sides: bool = False
    top_is_last: bool = False


_ORIENTATIONS = {
    2: _Orientation(Image.Transpose.FLIP_LEFT_RIGHT),
    3: _Orientation(Image.Transpose.ROTATE_180, top_is_last=True),
    4: _Orientation(Image.Transpose.FLIP_TOP_BOTTOM, top_is_last=True),
    5: _Orientation(Image.Transpose.TRANSPOSE, swaps_sides=True),
    6: _Orientation(Image.Transpose.ROTATE_270, swaps_sides=True),
    7: _Orientation(Image.Transpose.TRANSVERSE, swaps_sides=True, top_is_last=True),
    8: _Orientation(Image.Transpose.ROTATE_90, swaps_sides=True, top_is_last=True),
}


def decode(file: bytes, limits: DecodeLimits) -> Pixels:
    """Return a file's pixels, or raise BadImage. Of an animation, that is the first frame."""
    check_file_size(len(file), limits)
    resample = Image.Resampling[limits.layout.resample]
    try:
        with closing(_open(file, limits)) as image:
            orientation = _orientation(image)
            size = limits.layout.resized(_upright_size(image, orientation), limits.max_pixels)
            _fit_in_memory(image, file, size.width, orientation, limits)
            picture = _with_width(image, orientation, size.width, resample)
    except BadImage:
        raise
    except Exception as error:  # Pillow's readers raise all kinds on a damaged file
        if "truncated" in str(error).lower():
            raise BadImage(_CUT) from None
        raise BadImage(f"its file is damaged ({str(error)[:80]}). Save it again.") from None
    picture = picture.resize(size, resample)
    rgb = picture.tobytes()
    picture.close()
    return Pixels.of(size, rgb)


def _open(file: bytes, limits: DecodeLimits) -> Image.Image:
    """Read a file's header, by the format that its first bytes name, and check that it is whole.

    Pillow fills an animation's canvas on opening it, so that size is checked before.
    """
    stream = io.BytesIO(file)
    image: Image.Image
    if file.startswith(b"\x89PNG"):
        if file.rfind(b"IEND") < 0:
            raise BadImage(_CUT)
        if file[12:16] != b"IHDR":
            raise SyntaxError("it does not begin with a header")
        _check_canvas(Size(*struct.unpack_from(">II", file, 16)), file, limits)
        image = PngImagePlugin.PngImageFile(stream)
    elif file.startswith(b"GIF8"):
        _check_canvas(Size(*struct.unpack_from("<HH", file, 6)), file, limits)
        image = GifImagePlugin.GifImageFile(stream)
    elif file.startswith(b"RIFF") and file[8:12] == b"WEBP":
        if len(file) < 8 + int.from_bytes(file[4:8], "little"):
            raise BadImage(_CUT)
        image = WebPImagePlugin.WebPImageFile(stream)
    elif file.startswith(b"\xff\xd8\xff"):
        image = JpegImagePlugin.JpegImageFile(stream)
        if file.find(_JPEG_END, stream.tell()) < 0:
            raise BadImage(_CUT)
    else:
        raise BadImage(f"{_other_format(file)}. Send a PNG, JPEG, WebP or GIF.")
    _check_size(Size(*image.size))
    return image


def _other_format(file: bytes) -> str:
    if file[4:8] == b"ftyp" and file[8:11] in (b"hei", b"hev", b"mif", b"msf", b"avi"):
        return f"it is {'AVIF' if b'avif' in file[8:32] else 'HEIC'}, which cannot be read"
    return "its data is in no format that can be read" if file else "it has no data"


def _check_size(size: Size) -> None:
    if size.pixels > MAX_CANVAS_PIXELS or max(size) > MAX_SIDE:
        raise BadImage(
            f"it has {size.width} by {size.height} pixels, and the limit is "
            f"{MAX_CANVAS_PIXELS // 10**6} megapixels and {MAX_SIDE} a side. Scale it down."
        )


def _check_canvas(size: Size, file: bytes, limits: DecodeLimits) -> None:
    _check_size(size)
    _check_memory(size, len(file) + _count_canvases(file) * _PIXEL_BYTES * size.pixels, limits)


def _check_memory(size: Size, needed_bytes: int, limits: DecodeLimits) -> None:
    if needed_bytes + STRIPS_BYTES > limits.memory_bytes:
        raise BadImage(
            f"decoding its {size.width} by {size.height} pixels takes "
            f"{format_size(needed_bytes + STRIPS_BYTES)}, and media.decode_memory is "
            f"{format_size(limits.memory_bytes)}. Scale it down, or raise that setting."
        )


def _count_canvases(file: bytes) -> int:
    """Return how many copies of the whole picture a PNG's, GIF's or WebP's decoder holds."""
    if file.startswith(b"RIFF"):
        return _WEBP_CANVASES
    is_animated_png = file.startswith(b"\x89PNG") and file.find(b"acTL", 0, file.find(b"IDAT")) > 0
    return 3 if is_animated_png else 1


def _fit_in_memory(
    image: Image.Image, file: bytes, width: int, orientation: _Orientation, limits: DecodeLimits
) -> None:
    """Raise BadImage if decoding takes too much memory. A JPEG is first asked to shrink instead."""
    size = Size(*image.size)
    resized_bytes = _PIXEL_BYTES * width * _upright_size(image, orientation).height
    canvas_bytes = _PIXEL_BYTES * size.pixels
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        copies = 2 if image.format == "WEBP" else 1  # libwebp has its own copy of the file
        canvases_bytes = _count_canvases(file) * canvas_bytes
        _check_memory(size, copies * len(file) + canvases_bytes + resized_bytes, limits)
        return
    fixed_bytes = len(file) + _coefficients_bytes(image, file)
    for scale in (1, 2, 4, 8):
        needed_bytes = fixed_bytes + canvas_bytes // scale**2 + resized_bytes // scale
        if needed_bytes + STRIPS_BYTES <= limits.memory_bytes:
            break
    _check_memory(size, needed_bytes, limits)
    image.draft(None, (max(size.width // scale, 1), max(size.height // scale, 1)))


def _coefficients_bytes(image: JpegImagePlugin.JpegImageFile, file: bytes) -> int:
    """Return what libjpeg holds, at any scale, for a file of several scans."""
    assert image.fp
    start = image.fp.tell()
    has_more_scans = file.find(_JPEG_SCAN, start, file.find(_JPEG_END, start)) >= 0
    if not (has_more_scans or image.info.get("progressive")):
        return 0
    samples = [max(across * down, 1) for _, across, down, _ in image.layer]
    return 2 * image.width * image.height * sum(samples) // max(samples)


def _orientation(image: Image.Image) -> _Orientation:
    if image.format == "PNG":
        image.load()  # its EXIF may follow the pixels
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore damaged EXIF too
        value = None
    return _ORIENTATIONS.get(value or 1, _Orientation())


def _upright_size(image: Image.Image, orientation: _Orientation) -> Size:
    return Size(image.height, image.width) if orientation.swaps_sides else Size(*image.size)


def _with_width(
    image: Image.Image, orientation: _Orientation, width: int, resample: Image.Resampling
) -> Image.Image:
    """Return the picture upright, in RGB and resized to `width`, with its height unchanged.

    It goes strip by strip, so that no step copies the whole canvas. Pillow also resizes the width
    first, so resizing the height afterwards gives the pixels of a single call.
    """
    upright = _upright_size(image, orientation)
    result = Image.new("RGB", (width, upright.height))
    strip_rows = max(_STRIP_PIXELS // max(upright.width, width), 1)
    for top in range(0, upright.height, strip_rows):
        num_rows = min(strip_rows, upright.height - top)
        start = upright.height - top - num_rows if orientation.top_is_last else top
        if orientation.swaps_sides:
            strip = image.crop((start, 0, start + num_rows, image.height))
        else:
            strip = image.crop((0, start, image.width, start + num_rows))
        strip = _in_rgb(strip)
        if orientation.transpose is not None:
            strip = strip.transpose(orientation.transpose)
        result.paste(strip.resize((width, num_rows), resample), (0, top))
    return result


def _in_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, on white where the picture is transparent."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
