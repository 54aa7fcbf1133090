"""The sizes of a vision tower, and the memory that its pictures take."""

from dataclasses import dataclass

from launcher.memory.image_layouts import ImageLayout
from launcher.settings.sizes import MIB

# Attention takes its queries in blocks whose scores are at most this large, in float32.
SCORE_BLOCK_BYTES = 64 * MIB
_SCORE_COPIES = 3  # raw, masked and normalised
# The encoder cache holds four of the largest pictures, or as few as two if four exceed this.
_CACHE_BYTES = 64 * MIB
_UNPACKED_PIXEL_BYTES = 3 * 3  # three 8-bit copies
_FLOAT_PIXEL_BYTES = 3 * 4 * 4  # four copies on the way to normalised patches
# The hidden states that wait between two stages of an encoding: the residual, its norm and rotary
# tables. Attention in blocks also leaves its queries, keys, values and outputs, padded or not.
_FUSED_STATES = 4
_UNFUSED_STATES = 14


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
    patch_bytes: int = 0  # the temporaries of a layer's attention or MLP, for one patch
    hidden_bytes: int = 0  # one patch's hidden state
    heads: int = 1
    head_size: int = 0
    num_deepstack_layers: int = 0  # the layers whose output is kept until the last has run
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
        affordable_tokens = _CACHE_BYTES // max(self.feature_bytes, 1)
        return min(max(affordable_tokens, 2 * self.max_tokens), 4 * self.max_tokens)

    @property
    def cache_bytes(self) -> int:
        """The encoder cache, and two copies of one picture's part on its way in or out."""
        return (self.cache_tokens + 2 * self.max_tokens) * self.feature_bytes

    @property
    def pixels_bytes(self) -> int:
        """The one picture that the engine has unpacked."""
        return _UNPACKED_PIXEL_BYTES * self.max_pixels

    def state_bytes(self, is_fused: bool) -> int:
        """Return what the largest picture holds while it is partly encoded and other work runs."""
        num_states = (_FUSED_STATES if is_fused else _UNFUSED_STATES) + self.num_deepstack_layers
        return num_states * self._patches_in_pass(self.max_tokens) * self.hidden_bytes

    def activation_bytes(self, num_tokens: int, is_fused: bool) -> int:
        """Return the tower's working memory for a picture of `num_tokens` image tokens.

        That is the larger of embedding its patches and of half a layer.
        """
        num_patches = self._patches_in_pass(num_tokens)
        layer_bytes = num_patches * self.patch_bytes
        floats_bytes = _FLOAT_PIXEL_BYTES * self.max_pixels * num_tokens // self.max_tokens
        scores_bytes = 0 if is_fused else min(4 * self.heads * num_patches**2, SCORE_BLOCK_BYTES)
        return max(floats_bytes + layer_bytes // 2, layer_bytes + _SCORE_COPIES * scores_bytes)

    def encoding_cost(self, num_tokens: int) -> int:
        """Return how many prompt tokens take as long to prefill as a picture takes to encode."""
        patch_cost = self.patch_cost + self.pair_cost * self._patches_in_pass(num_tokens)
        return max(round(num_tokens * self.patches_per_token * patch_cost), 1)

    def _patches_in_pass(self, num_tokens: int) -> int:
        return self.pass_patches or num_tokens * self.patches_per_token
