"""What runs in each step, and the memory that it may hold. Nothing here imports MLX."""
