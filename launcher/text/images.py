"""Pictures in a conversation, and the tokens that stand for them in its prompt.

A message's text has a mark where a picture is. So the picture moves with its text when messages
are merged or rewritten for a template, and it can be shown in any role.
"""

import re
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from launcher.memory.image_layouts import ImageLayout, Size
from launcher.text.prompt import BadPrompt, ImageSpan

# Like QUOTE_MARK, it survives JSON, and it is random so that no client's text contains it.
_MARK_START = f"^{secrets.randbelow(10**18):018}:"
IMAGE_MARK = re.compile(rf"({re.escape(_MARK_START)}\d+:\d+:\d+;)")


class MessageImage(NamedTuple):
    """A picture in a message: its number among the request's, and its size after resizing."""

    number: int
    size: Size

    @property
    def mark(self) -> str:
        """The text that stands for the picture in `Message.content`."""
        return f"{_MARK_START}{self.number}:{self.size.width}:{self.size.height};"

    @classmethod
    def from_mark(cls, mark: str) -> "MessageImage":
        number, width, height = map(int, mark[len(_MARK_START) : -1].split(":"))
        return cls(number, Size(width, height))


def has_images(text: str) -> bool:
    return _MARK_START in text


class Placeholders:
    """A rendered chat with the model's placeholder for each picture.

    In `text`, each run of image tokens is written as one, since a history of screenshots would be
    megabytes for the tokenizer. `expand` restores the runs.
    """

    def __init__(self, rendered: str, layout: ImageLayout | None) -> None:
        self.text = rendered
        self._run_lengths: list[int] = []
        self._runs: list[tuple[int, int, int]] = []  # each picture's number, first and last run
        if layout and has_images(rendered):
            self._token_id = layout.image_token_id
            pieces = IMAGE_MARK.split(rendered)
            parts = map(MessageImage.from_mark, pieces[1::2])
            pieces[1::2] = [self._add(part, layout) for part in parts]
            self.text = "".join(pieces)

    @property
    def num_omitted_tokens(self) -> int:
        """How many more tokens the prompt has than `text`."""
        return sum(self._run_lengths) - len(self._run_lengths)

    def expand(
        self, tokens: "array[int]", boundaries: Sequence[int]
    ) -> tuple["array[int]", tuple[int, ...], tuple[ImageSpan, ...]]:
        """Return the prompt's tokens, boundaries and pictures, given those of `text`."""
        if not self._runs:
            return tokens, tuple(boundaries), ()
        positions = [index for index, token in enumerate(tokens) if token == self._token_id]
        if len(positions) != len(self._run_lengths):
            raise BadPrompt(
                "The chat template wrote an image token that stands for no image. Check that "
                "chat_template_kwargs has none."
            )
        expanded = array("i")
        start = 0
        for position, length in zip(positions, self._run_lengths, strict=True):
            expanded += tokens[start:position] + array("i", [self._token_id]) * length
            start = position + 1
        expanded += tokens[start:]
        shifts = [0, *accumulate(length - 1 for length in self._run_lengths)]

        def moved(position: int) -> int:
            return position + shifts[bisect_left(positions, position)]

        spans = []
        for number, first, last in self._runs:
            offset = moved(positions[first])
            spans.append(ImageSpan(number, offset, moved(positions[last] + 1) - offset))
        return expanded, tuple(map(moved, boundaries)), tuple(spans)

    def _add(self, part: MessageImage, layout: ImageLayout) -> str:
        """Note a picture's runs of image tokens, and return its shortened placeholder."""
        token = layout.image_token
        run = re.compile(f"(?:{re.escape(token)})++")
        placeholder = layout.placeholder(part.size)
        first = len(self._run_lengths)
        self._run_lengths += [len(tokens) // len(token) for tokens in run.findall(placeholder)]
        self._runs.append((part.number, first, len(self._run_lengths) - 1))
        return run.sub(lambda _: token, placeholder)
