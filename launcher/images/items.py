"""Pairing a prompt's image tokens with their pictures."""

from collections.abc import Sequence

from launcher.engine.protocol.images import ImageItem, Pixels
from launcher.text.images import MessageImage
from launcher.text.prompt import Prompt


def add_picture(pictures: list[Pixels], pixels: Pixels) -> MessageImage:
    """Append to a request's pictures, and return what a message holds of the new one."""
    pictures.append(pixels)
    return MessageImage(len(pictures) - 1, pixels.size)


def image_items(prompt: Prompt, pictures: Sequence[Pixels]) -> tuple[ImageItem, ...]:
    """Return a request's `mm_items`. A picture whose message was truncated away has none."""
    return tuple(
        ImageItem(span.offset, span.length, pictures[span.number]) for span in prompt.image_spans
    )
