"""Running a whole decode step as one CUDA graph.

`tracing` turns a step into MLX's primitives, `lowering` turns those into launches, and a
`recording` gives them memory and hands them to the `driver`. `step` does so once for each shape.
"""

from launcher.engine.backends.cuda.graph.captured_graph import Argument
from launcher.engine.backends.cuda.graph.graph_cache import GraphCache

__all__ = ["Argument", "GraphCache"]
