"""From a picture's file to the pixels that a vision tower takes. Nothing here starts MLX."""
