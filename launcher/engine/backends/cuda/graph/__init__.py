"""Capture a whole decode step as one CUDA graph, and replay it.

The graph is built from a trace, not by stream capture:

1. `tracing` records the step as a list of MLX primitives and kernel calls.
2. `lowering` turns that list into kernel launches, generating fused kernels for the primitives.
3. `captured_graph` gives the launches fixed addresses and hands them to the `driver`.

`graph_cache` does this once for each shape of the arguments. `elementwise`, `movement`,
`reductions` and `layers` hold the lowering rule of each primitive, and `values`, `indices` and
`loop` generate the source.
"""

from launcher.engine.backends.cuda.graph.captured_graph import Argument
from launcher.engine.backends.cuda.graph.download import Downloader
from launcher.engine.backends.cuda.graph.graph_cache import GraphCache
from launcher.engine.backends.cuda.graph.host_call import call_host
from launcher.engine.backends.cuda.graph.memory import Difference

__all__ = ["Argument", "Difference", "Downloader", "GraphCache", "call_host"]
