"""Estimate the memory of MLX's connections between ranks."""

from launcher.hardware.machine import Hardware
from launcher.settings.schema import ClusterSettings
from launcher.settings.sizes import MIB

RING_BYTES = 32 * MIB  # all-reduce buffers: two buffers of 8 MiB for each neighbour
_IDLE_RING_BYTES = 4 * MIB  # what remains once those are returned to the system
_ESTIMATED_BYTES = {"nccl": 512 * MIB, "jaccl": 128 * MIB}  # start-up measures any excess


def returns_buffers(cluster: ClusterSettings, hardware: Hardware) -> bool:
    """Return whether a rank frees the ring's all-reduce buffers, which a pipeline does not use."""
    on_linux = hardware.backend.name != "metal"
    return on_linux and (cluster.transport, cluster.split) == ("ring", "pipeline")


def link_bytes(cluster: ClusterSettings, hardware: Hardware) -> int:
    """Return the transport's memory. On a discrete GPU only NCCL's is in the budget."""
    if not cluster.nodes or not (hardware.shared or cluster.transport == "nccl"):
        return 0
    ring_bytes = _IDLE_RING_BYTES if returns_buffers(cluster, hardware) else RING_BYTES
    return _ESTIMATED_BYTES.get(cluster.transport, ring_bytes)
