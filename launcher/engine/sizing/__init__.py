"""Sizing a model without loading it, from the classes that mlx-lm would build."""
