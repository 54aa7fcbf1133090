"""What a prompt's pictures mean for prefix reuse and for the edges of prefill chunks."""

import hashlib
import json
from array import array
from dataclasses import replace

from launcher.engine.protocol.images import ImageItem
from launcher.engine.protocol.request import Failure, Request
from launcher.memory.image_layouts import GridLayout
from launcher.memory.vision_spec import VisionSpec

# A prefix that ends inside a picture must hold this many of its tokens, and so 124 bits of hash.
MIN_KEY_TOKENS = 4
_SHORT_PICTURE_KEY = 2**31 - 1  # in place of a picture that is shorter than that; no token has it


def with_hashes(tokens: "array[int]", items: tuple[ImageItem, ...]) -> "array[int]":
    """Return the tokens as the caches know them: each picture's are replaced by its hash.

    Two pictures of one size have the same placeholder tokens, and must not share state. The hash
    is spelled in negative numbers, which no text can pose as. A picture with too few tokens to
    spell it is named by the request's salt instead: see `salted`.
    """
    if not items:
        return tokens
    keys = array("i", tokens)
    for item in items:
        words = array("i", [word | -(2**31) for word in array("i", item.pixels.hash)])
        if item.length < MIN_KEY_TOKENS:
            words = array("i", [_SHORT_PICTURE_KEY])
        keys[item.offset : item.end] = (words * (item.length // len(words) + 1))[: item.length]
    return keys


def salted(request: Request) -> Request:
    """Return the request with the salt and the pictures' hashes by which the caches know it.

    The client's salt goes into the hashes, so that no other salt shares an encoding. The hashes of
    the pictures that are too short for `with_hashes` go into the salt, in their order. Every salt
    is hashed, so a client cannot choose one that stands for such pictures.
    """
    items = request.mm_items
    short_hashes = [item.pixels.hash.hex() for item in items if item.length < MIN_KEY_TOKENS]
    if not (request.cache_salt or short_hashes):
        return request
    if request.cache_salt:
        items = tuple(_with_salt(item, request.cache_salt) for item in items)
    salt = hashlib.sha256(json.dumps([request.cache_salt, short_hashes]).encode()).hexdigest()
    return replace(request, mm_items=items, cache_salt=salt)


def _with_salt(item: ImageItem, salt: str) -> ImageItem:
    salted_hash = hashlib.sha256(item.pixels.hash + salt.encode(errors="surrogatepass")).digest()
    return item._replace(pixels=replace(item.pixels, hash=salted_hash))


def image_across(items: tuple[ImageItem, ...], position: int) -> ImageItem | None:
    """Return the picture that has tokens on both sides of a cut at `position`, if one does."""
    return next((item for item in items if item.offset < position < item.end), None)


def rope_shift(items: tuple[ImageItem, ...], vision: VisionSpec | None, position: int) -> int:
    """Return how far the rotary position of text lies from its index, after the earlier pictures.

    With positions on three axes, a picture takes only as many as its longer side has tokens.
    """
    if not (vision and vision.has_grid_positions):
        return 0
    assert isinstance(vision.layout, GridLayout)
    cell = vision.layout.cell
    return sum(
        max(item.pixels.size) // cell - item.length for item in items if item.end <= position
    )


def image_refusal(request: Request, vision: VisionSpec | None) -> Failure | None:
    """Return the failure for pictures that were not prepared for this engine's tower, or None."""
    previous_end = 0
    for number, item in enumerate(request.mm_items, 1):
        if not vision:
            return Failure("engine_error", "The request has images, and vision is off.")
        num_tokens = request.prompt[item.offset : item.end].count(vision.layout.image_token_id)
        is_in_place = previous_end <= item.offset and item.end < len(request.prompt)
        has_its_tokens = num_tokens == vision.layout.num_tokens(item.pixels.size)
        if not (is_in_place and has_its_tokens and num_tokens <= vision.max_tokens):
            return Failure("engine_error", f"Image {number} does not match its prompt's tokens.")
        previous_end = item.end
    return None
