"""The load generator, and the commands built on it: `bench`, `tune` and `soak`."""
