"""Start-up, the step loop, sampling, speculation and MLX's limits."""
