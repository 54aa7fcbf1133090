"""Scheduling: which sequences run in each step, and the memory that they may use. No MLX here."""
