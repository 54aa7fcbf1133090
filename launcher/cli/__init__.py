"""Thin commands, and rendering. Each command imports what it needs when it runs."""
