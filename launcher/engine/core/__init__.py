"""The step loop, the executor, and the start-up that measures and warms them."""
