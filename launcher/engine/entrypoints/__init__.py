"""The child processes, each a module with a `main(parent)`."""
