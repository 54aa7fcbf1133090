"""Resolve the addresses of a cluster's nodes, as seen from this machine."""

import socket

import psutil

from launcher.errors import LaunchError
from launcher.settings.node_list import host_and_port
from launcher.settings.schema import ClusterSettings, is_loopback


def resolve(cluster: ClusterSettings, rank: int) -> tuple[str, int]:
    """Return the IPv4 address and the port of `rank`.

    Given a host name, MLX would take the name's first address, which is often an IPv6 one.
    """
    hosts, ports = zip(*(host_and_port(node["address"]) for node in cluster.nodes), strict=True)
    fix = "Give its IPv4 address in cluster.nodes."
    try:
        address = socket.gethostbyname(hosts[rank])
    except OSError:
        raise LaunchError(f"This machine cannot find {cluster.name(rank)}. {fix}") from None
    if is_loopback(address) and not is_loopback(hosts[rank]) and len(set(hosts)) > 1:
        cause = f"{cluster.name(rank)} is {address}, which the other nodes cannot reach"
        raise LaunchError(f"On this machine, {cause}. {fix}")
    return address, ports[rank]


def interface_of(address: str) -> str | None:
    """Return the name of this machine's network interface that has the IPv4 `address`."""
    interface_address = "127.0.0.1" if is_loopback(address) else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == interface_address for entry in entries):
            return name
    return None
