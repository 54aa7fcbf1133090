"""HTTP in, engine requests out. Memory and batching policy live in the engine."""
