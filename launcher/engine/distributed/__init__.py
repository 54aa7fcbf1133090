"""Run one model on several machines, with pipeline or tensor parallelism.

Rank 0 schedules and samples. It sends each step to the other ranks over a control channel, and
the tensors travel over the links of an MLX distributed group.
"""
