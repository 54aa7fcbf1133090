"""The backend that uses only MLX's built-in operations. It is what runs on Metal and the CPU."""
