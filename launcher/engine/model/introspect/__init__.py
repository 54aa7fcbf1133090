"""Infer how a model uses its caches, from a lazy dry run that computes nothing."""
