"""Changes to the layers of single mlx-lm families."""
