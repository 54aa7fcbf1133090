"""Split a model for pipeline or tensor parallelism."""
