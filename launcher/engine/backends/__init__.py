"""The implementations of `Backend`: MLX's built-in operations, and our own CUDA kernels."""
