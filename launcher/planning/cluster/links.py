"""The memory that MLX's links between ranks take."""

from launcher.hardware.machine import Hardware
from launcher.settings.schema import ClusterSettings
from launcher.settings.sizes import MIB

RING_BYTES = 32 * MIB  # for sums: two buffers of 8 MiB for each neighbour
_IDLE_RING_BYTES = 4 * MIB  # what is left once those are given back
_GUESSES = {"nccl": 512 * MIB, "jaccl": 128 * MIB}  # start-up measures what they take beyond


def returns_buffers(cluster: ClusterSettings, hardware: Hardware) -> bool:
    on_linux = hardware.backend.name != "metal"
    return on_linux and (cluster.transport, cluster.split) == ("ring", "pipeline")


def link_bytes(cluster: ClusterSettings, hardware: Hardware) -> int:
    if not cluster.nodes or not (hardware.shared or cluster.transport == "nccl"):
        return 0
    ring = _IDLE_RING_BYTES if returns_buffers(cluster, hardware) else RING_BYTES
    return _GUESSES.get(cluster.transport, ring)
