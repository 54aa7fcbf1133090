"""The implementations of `Backend`: stock MLX operations, and our CUDA kernels."""
