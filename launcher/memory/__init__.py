"""The sizes and formulas that the planner and the scheduler both use to count memory."""
