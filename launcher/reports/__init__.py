"""A Plan as data or text."""
