"""Measuring, searching and enduring: the load generator and what is built on it."""
