"""Splitting a model for pipeline and tensor parallelism."""
