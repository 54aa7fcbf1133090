"""The sizes of a vision tower, and the memory that its pictures take."""

from dataclasses import dataclass

from launcher.memory.image_layouts import ImageLayout
from launcher.settings.sizes import MIB

# Attention takes its queries in blocks whose scores are at most this large, in float32.
SCORE_BLOCK_BYTES = 64 * MIB
_SCORE_COPIES = 3  # raw, masked and normalised
_CACHED_IMAGES = 4  # the encoder cache holds this many of the largest pictures
_PIXEL_BYTES = 3 * (3 + 4 * 4)  # three 8-bit copies, and four on the way to normalised patches


@dataclass(frozen=True)
class VisionSpec:
    """All that planning and scheduling know about a model's vision tower."""

    family: str
    layout: ImageLayout
    max_pixels: int  # of a picture after resizing: the model's limit, until the plan lowers it
    weights_bytes: int = 0  # with the projector
    weights_basis: str = ""
    patches_per_token: int = 1
    pass_patches: int = 0  # the most patches that attend to one another; 0 for a whole picture's
    patch_bytes: int = 0  # the activations of one layer, for one patch
    heads: int = 1
    feature_bytes: int = 0  # the tower's output for one image token
    # The work of the tower, as a multiple of the text model's for one token: for each patch, and
    # for each pair of patches that attend to one another.
    patch_cost: float = 0
    pair_cost: float = 0
    has_grid_positions: bool = False  # its rotary positions have three axes (M-RoPE)
    is_bidirectional: bool = False  # in the text model, a picture's tokens all see one another

    @property
    def max_tokens(self) -> int:
        """The most image tokens of one picture."""
        return self.layout.max_tokens(self.max_pixels)

    @property
    def cache_tokens(self) -> int:
        """The number of image tokens whose encodings the encoder cache holds."""
        return _CACHED_IMAGES * self.max_tokens

    @property
    def cache_bytes(self) -> int:
        """The encoder cache, and two copies of one picture's part on its way in or out."""
        return (self.cache_tokens + 2 * self.max_tokens) * self.feature_bytes

    @property
    def pixels_bytes(self) -> int:
        """The one picture that the engine has unpacked."""
        return _PIXEL_BYTES * self.max_pixels

    @property
    def activation_bytes(self) -> int:
        """The tower's working memory for the largest picture."""
        num_patches = self._patches_in_pass(self.max_tokens)
        scores_bytes = min(4 * self.heads * num_patches**2, SCORE_BLOCK_BYTES)
        return num_patches * self.patch_bytes + _SCORE_COPIES * scores_bytes

    def encoding_cost(self, num_tokens: int) -> int:
        """Return how many prompt tokens take as long to prefill as a picture takes to encode."""
        patch_cost = self.patch_cost + self.pair_cost * self._patches_in_pass(num_tokens)
        return max(round(num_tokens * self.patches_per_token * patch_cost), 1)

    def _patches_in_pass(self, num_tokens: int) -> int:
        return self.pass_patches or num_tokens * self.patches_per_token
