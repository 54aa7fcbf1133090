"""The CUDA backend: custom kernels, and CUDA graphs for decode steps.

Each fast path is chosen by what a layer computes, not by the model's name, and a `fast.*` setting
turns it off. A `.cuh` file holds kernel code, and a Python module instantiates and launches it.
"""
