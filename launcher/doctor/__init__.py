"""`launch doctor`: checks of this machine, and a test of the engine on it."""
