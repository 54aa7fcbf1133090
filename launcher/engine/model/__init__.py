"""Load a model, infer how its layers use their caches, and run it on a given backend."""
