"""Decide how the memory budget is spent, and produce the Plan. No code here needs a device."""
