"""The plan for one model on several machines."""
