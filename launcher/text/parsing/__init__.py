"""Turning an answer's tokens into text, reasoning and tool calls."""
