"""Child processes, each a module with a `main(parent)`. `queries` is the caller of two."""
