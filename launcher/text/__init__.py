"""Text into tokens and tokens into text. Nothing here starts MLX, so the server can use it."""
