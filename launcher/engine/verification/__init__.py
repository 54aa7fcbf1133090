"""The parts of `launch doctor --verify` that need MLX."""
