"""Detect the machine, and measure its memory."""
