"""How each vision family sizes a picture, and which tokens stand for it in a prompt.

The server resizes pictures and tokenizes prompts, and it never starts MLX. So a family's geometry
is plain data here, and its tower is in `launcher/engine/model/multimodal`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Size(NamedTuple):
    """A picture's size in pixels, in Pillow's order."""

    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height


@dataclass(frozen=True, kw_only=True)
class ImageLayout(ABC):
    """The geometry of one model's pictures."""

    marker: str  # the token that the chat template writes for a picture; `placeholder` replaces it
    around_marker: tuple[str, str] = ("", "")  # what the template writes before and after it
    image_token: str  # the token whose embedding is replaced by one of the tower's outputs
    image_token_id: int
    resample: Literal["BICUBIC", "BILINEAR", "LANCZOS"] = "BICUBIC"  # of `PIL.Image.Resampling`
    min_pixels: int  # the lowest limit that `resized` can keep to
    max_pixels: int  # the model's own limit

    @abstractmethod
    def resized(self, size: Size, max_pixels: int) -> Size:
        """Return the size at which the tower takes a picture. It has at most `max_pixels`."""

    @abstractmethod
    def num_tokens(self, size: Size) -> int:
        """Return the number of image tokens for a picture that has been resized to `size`."""

    @abstractmethod
    def max_tokens(self, max_pixels: int) -> int:
        """Return the most image tokens that a picture of up to `max_pixels` can have."""

    @abstractmethod
    def placeholder(self, size: Size) -> str:
        """Return the text that replaces `marker` for a picture that has been resized to `size`."""


@dataclass(frozen=True, kw_only=True)
class GridLayout(ImageLayout):
    """A picture keeps about its own size, and each square of `cell` pixels a side is a token."""

    cell: int
    before: str = ""  # the text before the first image token
    row_break: str = ""
    after: str = ""

    def resized(self, size: Size, max_pixels: int) -> Size:
        max_cells = self.max_tokens(max_pixels)
        columns, rows = self._grid(size, min(max_pixels, self.max_pixels))
        # A thin strip is never less than one cell across, so its length has to give way.
        rows = min(max(rows, 1), max_cells)
        columns = min(max(columns, 1), max_cells // rows)
        return Size(columns * self.cell, rows * self.cell)

    def num_tokens(self, size: Size) -> int:
        return size.pixels // self.cell**2

    def max_tokens(self, max_pixels: int) -> int:
        return max(min(max_pixels, self.max_pixels) // self.cell**2, 1)

    def placeholder(self, size: Size) -> str:
        rows = [self.image_token * (size.width // self.cell)] * (size.height // self.cell)
        return self.before + self.row_break.join(rows) + self.after

    def _grid(self, size: Size, max_pixels: int) -> tuple[int, int]:
        """Return the columns and rows of cells."""
        columns, rows = (round(side / self.cell) for side in size)
        pixels = max(columns, 1) * max(rows, 1) * self.cell**2
        if pixels > max_pixels:
            return self._filling(size, max_pixels)
        if columns * rows * self.cell**2 < self.min_pixels:
            scale = math.sqrt(self.min_pixels / size.pixels)
            columns, rows = (math.ceil(side * scale / self.cell) for side in size)
        return columns, rows

    def _filling(self, size: Size, max_pixels: int) -> tuple[int, int]:
        """Return the largest grid of the picture's shape within `max_pixels`."""
        shrink = math.sqrt(size.pixels / max_pixels)
        columns, rows = (math.floor(side / shrink / self.cell) for side in size)
        return columns, rows


@dataclass(frozen=True, kw_only=True)
class FilledGridLayout(GridLayout):
    """A grid to which every picture is scaled, up or down, until it has the most tokens."""

    def _grid(self, size: Size, max_pixels: int) -> tuple[int, int]:
        return self._filling(size, max_pixels)


@dataclass(frozen=True, kw_only=True)
class BoundedGridLayout(GridLayout):
    """A grid whose longer side has a limit. A part of a cell counts as a whole one."""

    max_side: int

    def _grid(self, size: Size, max_pixels: int) -> tuple[int, int]:
        shrink = max(max(size) / self.max_side, 1)
        columns, rows = (math.ceil(math.floor(side / shrink) / self.cell) for side in size)
        if columns * rows * self.cell**2 > max_pixels:
            columns, rows = self._filling(size, max_pixels)
        return min(columns, self.max_side // self.cell), min(rows, self.max_side // self.cell)


@dataclass(frozen=True, kw_only=True)
class SquareLayout(ImageLayout):
    """Every picture is stretched to one square, and has the same number of tokens."""

    side: int
    tokens: int
    before: str = ""
    after: str = ""

    def resized(self, size: Size, max_pixels: int) -> Size:
        return Size(self.side, self.side)

    def num_tokens(self, size: Size) -> int:
        return self.tokens

    def max_tokens(self, max_pixels: int) -> int:
        return self.tokens

    def placeholder(self, size: Size) -> str:
        return self.before + self.image_token * self.tokens + self.after


@dataclass(frozen=True, kw_only=True)
class TiledLayout(ImageLayout):
    """A picture is cut into square tiles, which are followed by one tile of the whole of it."""

    tile: int  # pixels a side
    tile_tokens: int
    max_tiles: int  # along the longer side
    separator: str
    tile_label: str  # a format with `row` and `column`, which count from 1
    overview_label: str

    def resized(self, size: Size, max_pixels: int) -> Size:
        for longer in range(self.max_tiles, 0, -1):
            shorter = max(math.ceil(longer * min(size) / max(size)), 1)
            if longer * shorter * self.tile**2 <= max_pixels:
                break
        columns, rows = (longer, shorter) if size.width >= size.height else (shorter, longer)
        return Size(columns * self.tile, rows * self.tile)

    def num_tokens(self, size: Size) -> int:
        return self.max_tokens(size.pixels)

    def max_tokens(self, max_pixels: int) -> int:
        num_tiles = min(max_pixels, self.max_pixels) // self.tile**2
        return self.tile_tokens * (num_tiles + 1 if num_tiles > 1 else 1)

    def placeholder(self, size: Size) -> str:
        tokens = self.image_token * self.tile_tokens
        text = ""
        if size.pixels > self.tile**2:
            for row in range(1, size.height // self.tile + 1):
                for column in range(1, size.width // self.tile + 1):
                    text += self.separator + self.tile_label.format(row=row, column=column) + tokens
                text += "\n"
            text += "\n"
        return text + self.separator + self.overview_label + tokens + self.separator
