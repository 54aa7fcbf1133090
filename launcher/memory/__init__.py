"""The sizes and formulas that both the planner and the scheduler count with."""
