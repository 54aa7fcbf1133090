"""Structured output: llguidance grammars that constrain a completion to a schema or tool call."""
