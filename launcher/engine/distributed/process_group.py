"""Open MLX's distributed group, which carries the tensors between the ranks."""

import json
import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx

from launcher.engine.distributed.addresses import interface_of, resolve
from launcher.errors import LaunchError
from launcher.settings.schema import ClusterSettings

# The ring's last attempt to connect comes after 15 s. NCCL also starts CUDA and probes each route.
_OPEN_SECONDS = {"ring": 25, "jaccl": 25, "nccl": 120}


def opening_notice(cluster: ClusterSettings) -> str:
    """Describe the wait in `open_group`. The parent quotes this if the alarm ends the process."""
    return (
        f"Opening MLX's {cluster.transport} links, with a time-out of "
        f"{_OPEN_SECONDS[cluster.transport]} s. A firewall must let cluster.link_port and each "
        "node's own port through."
    )


def open_group(cluster: ClusterSettings, port: int) -> Any:
    """Connect to the other ranks, and return MLX's group. `port` is rank 0's port for tensors.

    MLX waits for the other ranks forever and holds the GIL, so the time-out is an alarm that kills
    this process.
    """
    with TemporaryDirectory() as folder:
        os.environ.update(link_variables(cluster, port, Path(folder, "nodes.json")))
        signal.alarm(_OPEN_SECONDS[cluster.transport])
        try:
            return mx.distributed.init(strict=True, backend=cluster.transport)
        except (RuntimeError, ValueError) as error:
            raise LaunchError(
                f"MLX cannot open its {cluster.transport} links ({str(error).strip()}). Check "
                "cluster.transport, and that a firewall lets cluster.link_port and each "
                "node's own port through."
            ) from None
        finally:
            signal.alarm(0)


def link_variables(cluster: ClusterSettings, port: int, file: Path) -> dict[str, str]:
    """Return the environment variables that tell MLX where the ranks are, and write `file`.

    Rank 0 listens on `port`. In a ring, every other rank listens at its own address. NCCL needs no
    file.
    """
    host, _ = resolve(cluster, 0)
    variables = {"MLX_RANK": str(cluster.rank)}
    if cluster.transport == "nccl":
        size = str(len(cluster.nodes))
        # NCCL would otherwise choose an interface itself, which may be on a public network.
        interface = interface_of(resolve(cluster, cluster.rank or 0)[0])
        if interface and not os.environ.get("NCCL_SOCKET_IFNAME"):
            variables["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without "=", it is a prefix
        return variables | {"MLX_WORLD_SIZE": size, "NCCL_HOST_IP": host, "NCCL_PORT": str(port)}
    if cluster.transport == "jaccl":
        devices = [[name or None for name in node["devices"]] for node in cluster.nodes]
        file.write_text(json.dumps(devices))
        return variables | {"MLX_JACCL_COORDINATOR": f"{host}:{port}", "MLX_IBV_DEVICES": str(file)}
    addresses = [(host, port), *(resolve(cluster, rank) for rank in range(1, len(cluster.nodes)))]
    file.write_text(json.dumps([["{}:{}".format(*address)] for address in addresses]))
    return variables | {"MLX_HOSTFILE": str(file)}
