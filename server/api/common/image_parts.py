"""Finding the image parts of a chat in any protocol, and putting pictures in their place."""

from collections.abc import Iterable, Iterator, Sequence

from launcher.text.images import MessageImage
from server.api.common.content import IMAGE_TYPES, PICTURE
from server.api.common.encoding import Json

_NESTING_KEYS = ("content", "source", "output")  # of a tool's result, and of a document


class ImageParts:
    """The image parts of a request, given the content of each of its messages.

    Past `max_images`, the oldest are left out, since a refusal would end an agent's session. They
    go half of the limit at a time, because each such change makes the prompt miss the cache.
    """

    def __init__(self, contents: Iterable[object], max_images: int) -> None:
        by_message = [parts for content in contents if (parts := list(_find(content)))]
        parts = [part for message_parts in by_message for part in message_parts]
        num_left_out = excess = max(len(parts) - max_images, 0)
        if excess:
            step = max(max_images // 2, 1)
            num_older = len(parts) - len(by_message[-1])
            num_left_out = max(min(excess + -excess % step, num_older), excess)
        self._max_images = max_images
        self._left_out = parts[:num_left_out]
        self._kept = parts[num_left_out:]

    def __bool__(self) -> bool:
        return bool(self._kept)

    @property
    def sources(self) -> list[str]:
        """Each kept picture's URL or base64 text, or "" if its part has neither."""
        return [_source(part) for part in self._kept]

    def replace(self, pictures: Sequence[MessageImage | str]) -> list[str]:
        """Change the parts in place, given each source's picture, or why it cannot be used.

        Return the cause for each part that the model will not see.
        """
        too_many = f"a request may have {self._max_images} images (media.max_images)."
        results = [too_many] * len(self._left_out) + list(pictures)
        for part, result in zip([*self._left_out, *self._kept], results, strict=True):
            part.clear()
            if isinstance(result, MessageImage):
                part.update(type=PICTURE, text=result.mark)
            else:
                fault = f"{result} Send fewer." if result == too_many else result
                part.update(type=PICTURE, text=f"[An image was left out: {result}]", fault=fault)
        return [result for result in results if isinstance(result, str)]


def _find(value: object) -> Iterator[Json]:
    if isinstance(value, list):
        for element in value:
            yield from _find(element)
    elif isinstance(value, dict) and isinstance(kind := value.get("type"), str):
        if kind in IMAGE_TYPES:
            yield value
        else:
            yield from _find([value.get(key) for key in _NESTING_KEYS])


def _source(part: Json) -> str:
    match part:
        case (
            {"image_url": str(source) | {"url": str(source)}}
            | {"source": {"data": str(source)} | {"url": str(source)}}
            | {"data": str(source)}  # as an MCP server returns it
        ):
            return source
    return ""
