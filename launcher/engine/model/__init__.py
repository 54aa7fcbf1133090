"""Loading a model, learning its layers, and running a pass through a given backend."""
