"""Grammars that hold an answer to a schema or a tool call."""
