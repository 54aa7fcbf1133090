"""Pictures as people have them give the pixels of the clean picture, or an error with the cause."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps

from launcher.engine.protocol.images import Pixels
from launcher.images.decoding import decode
from launcher.images.encoded import BadImage, decode_base64
from launcher.images.store import PixelStore
from launcher.memory.image_decoding import STRIPS_BYTES, DecodeLimits
from launcher.memory.image_layouts import GridLayout, Size
from launcher.settings.sizes import MIB
from tests.support.pictures import noise, saved

LAYOUT = GridLayout(
    marker="<i>", image_token="<i>", image_token_id=1, cell=8, min_pixels=64, max_pixels=2**21
)
LIMITS = DecodeLimits(LAYOUT, 2048, 96 * MIB)
CLEAN = noise(size=(101, 67))
GREY = CLEAN.convert("L")
PALETTE = CLEAN.quantize(200)


def expected(image, limits=LIMITS):
    size = LAYOUT.resized(Size(*image.size), limits.max_pixels)
    return Pixels.of(size, image.convert("RGB").resize(size, Image.Resampling.BICUBIC).tobytes())


def distance(pixels, other):
    assert pixels.size == other.size
    ours, theirs = (np.frombuffer(each.rgb(), np.uint8).astype(int) for each in (pixels, other))
    return np.abs(ours - theirs).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.fixture(autouse=True)
def several_strips(monkeypatch):
    monkeypatch.setattr("launcher.images.decoding._STRIP_PIXELS", 1500)


@pytest.mark.parametrize(
    ("image", "format", "options", "clean"),
    [
        (CLEAN, "PNG", {}, CLEAN),
        (CLEAN, "WEBP", {"lossless": True}, CLEAN),
        (CLEAN.convert("RGBA"), "PNG", {}, CLEAN),
        (GREY, "PNG", {}, GREY),
        (GREY.convert("LA"), "PNG", {}, GREY),
        (GREY.convert("1"), "PNG", {}, GREY.convert("1")),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG", {}, GREY),
        (PALETTE, "PNG", {}, PALETTE),
        (PALETTE, "GIF", {"save_all": True, "append_images": [GREY]}, PALETTE),
        (CLEAN, "PNG", {"save_all": True, "append_images": [noise(1, CLEAN.size)]}, CLEAN),
        (CLEAN, "PNG", {"exif": b"Exif\0\0damaged"}, CLEAN),
    ],
)
def test_a_lossless_file_gives_exactly_the_clean_pixels(image, format, options, clean):
    assert decode(saved(image, format, **options), LIMITS) == expected(clean)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_close_to_the_clean_picture(mode, progressive):
    file = saved(CLEAN.convert(mode), "JPEG", quality=100, subsampling=0, progressive=progressive)
    assert distance(decode(file + b"a phone's trailer", LIMITS), expected(CLEAN)) < 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_a_picture_upright(format, orientation, tmp_path):
    CLEAN.save(tmp_path / "file", format, exif=exif(orientation))
    with Image.open(tmp_path / "file") as image:
        upright = ImageOps.exif_transpose(image)
    assert upright.size == (CLEAN.size[::-1] if orientation > 4 else CLEAN.size)
    assert decode((tmp_path / "file").read_bytes(), LIMITS) == expected(upright)


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP"])
def test_what_is_transparent_is_white(format):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    clean = Image.new("RGB", (32, 32), "white")
    for canvas in (image, clean):
        canvas.paste("black", (8, 8, 20, 20))
    assert decode(saved(image, format, lossless=True), LIMITS) == expected(clean)


def test_a_photo_too_large_for_the_memory_is_decoded_at_a_smaller_scale():
    photo = noise(size=(8, 6)).resize((1600, 1200))
    limits = LIMITS._replace(memory_bytes=STRIPS_BYTES + MIB)
    assert distance(decode(saved(photo, "JPEG", quality=95), limits), expected(photo)) < 2
    with pytest.raises(BadImage, match=r"1600 by 1200 pixels takes .* media.decode_memory"):
        decode(saved(photo, "JPEG", progressive=True), limits)


def png_claiming(width, height):
    file = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        *((saved(CLEAN, format)[:-900], "cut short") for format in ("PNG", "JPEG", "WEBP")),
        (png_claiming(20_000, 20_000), "20000 by 20000 pixels, and the limit is 128 megapixels"),
        (png_claiming(70_000, 1), "65535 a side"),
        (png_claiming(8000, 6000), "media.decode_memory is 96"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "it is HEIC"),
        (saved(CLEAN, "TIFF"), "Send a PNG, JPEG, WebP or GIF"),
        (b"", "no data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_it_is_decoded(file, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(BadImage, match=cause):
        decode(file, LIMITS)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_cut_or_damaged_file_raises_nothing_but_bad_image(format):
    file = saved(noise(size=(16, 16)), format, exif=exif(6))
    random = np.random.default_rng(0)
    for end in range(0, len(file) - 12, 17):
        with pytest.raises(BadImage):
            decode(file[:end], LIMITS)
    for position in range(min(len(file), 200)):
        try:
            decode(file[:position] + random.bytes(1) + file[position + 1 :], LIMITS)
        except BadImage as error:
            assert error.cause.endswith(".")


@given(st.binary(max_size=200), st.integers(1, 90))
def test_base64_may_be_wrapped_unpadded_or_url_safe(file, piece_size):
    wrapped = base64.encodebytes(file).replace(b"\n", b"\r\n")
    for text in (wrapped, base64.urlsafe_b64encode(file).rstrip(b"=")):
        pieces = [text[start : start + piece_size] for start in range(0, len(text), piece_size)]
        assert decode_base64([b"data:image/jpeg;base64,", *pieces]) == file


def test_the_store_reuses_space_but_never_that_of_a_picture_in_use():
    pictures = [expected(noise(seed)) for seed in range(30)]
    size = max(len(picture.deflated) for picture in pictures)
    store = PixelStore(kept_bytes=3 * size)
    in_use = store.add("first", pictures[0])
    for number, picture in enumerate(pictures[1:]):
        assert store.add(number, picture).rgb() == picture.rgb()
        assert store.get(number).place.offset <= 6 * size
    assert store.get(0) is None
    assert store.get("first") is in_use
    assert in_use.rgb() == pictures[0].rgb()
