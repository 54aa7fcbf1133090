"""The CPU backend: threaded vector kernels on the packed weights, compiled for this machine.

MLX's own CPU operations use one thread, and hardly any vector instructions.
"""
