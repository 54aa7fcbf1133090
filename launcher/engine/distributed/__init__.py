"""One model on several machines: how the ranks meet, and how each runs its part of a step."""
