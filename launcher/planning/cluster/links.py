"""Estimate the memory of MLX's connections between ranks."""

from launcher.hardware.machine import Hardware
from launcher.settings.schema import ClusterSettings
from launcher.settings.sizes import MIB

# Start-up measures any excess over these.
_BYTES_BY_TRANSPORT = {
    "ring": 32 * MIB,  # all-reduce buffers: two buffers of 8 MiB for each neighbour
    "nccl": 512 * MIB,
    "jaccl": 128 * MIB,
}


def link_bytes(cluster: ClusterSettings, hardware: Hardware) -> int:
    """Return the transport's memory. On a discrete GPU only NCCL's is in the budget."""
    if not cluster.nodes or not (hardware.shared or cluster.transport == "nccl"):
        return 0
    return _BYTES_BY_TRANSPORT[cluster.transport]
