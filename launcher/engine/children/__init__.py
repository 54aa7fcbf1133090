"""The engine's child processes, and the one way to start a child and talk to it."""
