"""Turning a completion's tokens into text, reasoning and tool calls."""
