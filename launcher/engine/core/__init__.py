"""The engine's step loop, its executor, and its start-up: loading, profiling and warm-up."""
