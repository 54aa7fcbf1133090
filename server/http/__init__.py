"""Connections, middleware, and the memory that requests hold."""
