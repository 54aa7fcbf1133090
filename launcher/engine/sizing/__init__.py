"""Size a model without loading its weights, by building mlx-lm's classes lazily."""
