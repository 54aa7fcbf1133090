"""The `launch` commands and their output.

Commands hold little logic, and import heavy modules only when they run, to keep --help fast.
"""
