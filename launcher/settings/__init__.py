"""Typed settings, the layers that they come from, and the origin of each value."""
