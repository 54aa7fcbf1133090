"""Chat templates, tokenizers and output parsing. Nothing here starts MLX, so the server uses it."""
