"""The plain data that passes between the server, the scheduler and the executor. No MLX here."""
