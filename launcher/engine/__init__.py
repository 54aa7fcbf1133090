"""Scheduler, runner, caches and model sizing. Only this package imports MLX."""
