"""Replacements for the code of particular mlx-lm layers. Recheck each after an upgrade."""
