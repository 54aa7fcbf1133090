"""The plan for several models under one budget."""
