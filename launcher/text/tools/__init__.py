"""Tool-call formats, one file for each model family, and the parts that they share.

To add a format, start with `format.ToolFormat`.
"""
