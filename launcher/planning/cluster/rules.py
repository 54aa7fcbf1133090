"""Validate a cluster's settings, and derive the number of batches in flight."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from launcher.errors import Problem, SettingsError
from launcher.hardware.machine import Hardware
from launcher.memory.model_spec import ModelSpec
from launcher.planning.derive import refuse
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.merge import ResolvedSettings
from launcher.settings.node_list import MAX_NODES, host_and_port
from launcher.settings.schema import is_loopback

_BACKENDS = {"nccl": "cuda", "jaccl": "metal"}  # the backend that each transport needs
_CLUSTER_KEYS = [
    f"cluster.{key}" for key in ("split", "transport", "batches", "link_port", "timeout")
]


def check_alone(resolved: ResolvedSettings) -> list[str]:
    """Check a plan without nodes: refuse a rank, and warn about other cluster settings."""
    if resolved.set_by_user("cluster.rank"):
        message = "there is no cluster here. Name the profile that has the [[cluster.nodes]]."
        raise refuse(resolved, "cluster.rank", message)
    keys = [key for key in _CLUSTER_KEYS if resolved[key].value != DECLARATIONS[key].default]
    return [f"{resolved.name(key)} has no effect without cluster.nodes." for key in keys]


def check_rank(resolved: ResolvedSettings) -> None:
    """Refuse a rank that no node has."""
    rank = resolved["cluster.rank"].value or 0
    num_nodes = len(resolved["cluster.nodes"].value)
    if rank >= num_nodes:
        message = f"there is no rank {rank} among {num_nodes} nodes. Use 0 to {num_nodes - 1}."
        raise refuse(resolved, "cluster.rank", message)


def check_alike(nodes: Sequence[ResolvedSettings], keys: Iterable[str]) -> None:
    """Refuse nodes that disagree on a shared setting. Only a node's own profile can cause that."""
    for key in keys:
        for rank, node in enumerate(nodes):
            if node[key].value != nodes[0][key].value:
                message = (
                    f"all nodes share this, but rank 0 has {nodes[0].name(key)} and rank {rank} "
                    f"has {node.name(key)}. Set it in the cluster's profile, and in no node's."
                )
                raise SettingsError(Problem("", key, message))


def check_ports(rank_zero: ResolvedSettings) -> None:
    """Refuse two listeners on one address.

    cluster.link_port may equal rank 0's own port, because rank 0 has closed that by the time its
    link opens.
    """
    cluster = rank_zero.settings.cluster
    server = rank_zero.settings.server
    listeners = [
        (*host_and_port(node["address"].replace("localhost:", "127.0.0.1:")), cluster.name(rank))
        for rank, node in enumerate(cluster.nodes)
    ]
    host, port, _ = listeners[0]
    if cluster.link_port not in (0, port):
        listeners.append((host, cluster.link_port, rank_zero.name("cluster.link_port")))
    if server.host.lower().replace("localhost", "127.0.0.1") in (host, "0.0.0.0"):
        listeners.append((host, server.port, f"HTTP, with {rank_zero.name('server.port')},"))
    for (*earlier_address, earlier_name), (*address, name) in combinations(listeners, 2):
        if address == earlier_address:
            message = f"{name} needs the port of {earlier_name}. Give one of them another."
            raise refuse(rank_zero, "cluster.nodes", message)


def check(resolved: ResolvedSettings, hardware: Sequence[Hardware]) -> list[str]:
    """Refuse a split or transport that cannot work on these nodes, and return warnings."""
    cluster = resolved.settings.cluster
    backends = {machine.backend.name for machine in hardware}
    if resolved["prompt_cache.disk"].value:
        message = "a cluster keeps its prompt cache in memory only. Set this to 0."
        raise refuse(resolved, "prompt_cache.disk", message)
    if resolved["model.idle_timeout"].value:
        message = "a cluster keeps its model loaded. Leave this out."
        raise refuse(resolved, "model.idle_timeout", message)
    if len({is_loopback(host) for host in _hosts(resolved)}) > 1:
        message = "other machines cannot reach a loopback address. Give every node its real one."
        raise refuse(resolved, "cluster.nodes", message)
    if cluster.split == "tensor" and len(backends) > 1:
        message = f"the nodes run on {' and '.join(sorted(backends))}, not on one. Use pipeline."
        raise refuse(resolved, "cluster.split", message)
    if cluster.split == "tensor" and (cluster.batches or 1) > 1:
        message = "in a tensor split every node works on the same batch. Leave this out."
        raise refuse(resolved, "cluster.batches", message)
    if (cluster.batches or 1) > MAX_NODES:
        message = f"more than one for each node gains little. Use {MAX_NODES} or fewer."
        raise refuse(resolved, "cluster.batches", message)
    needed = _BACKENDS.get(cluster.transport)
    if not needed:
        return []
    if backends != {needed}:
        message = f"{cluster.transport} needs the {needed} backend on every node. Use ring."
        raise refuse(resolved, "cluster.transport", message)
    if cluster.transport == "nccl" and cluster.split == "pipeline":
        message = "MLX cannot send to one rank over NCCL. Use ring, or cluster.split = tensor."
        raise refuse(resolved, "cluster.transport", message)
    for rank, node in enumerate(cluster.nodes if cluster.transport == "jaccl" else ()):
        if len(node.get("devices", ())) != len(cluster.nodes):
            message = (
                f"jaccl needs `devices` for rank {rank}: its RDMA device to each rank, and "
                '"" to itself, such as ["", "rdma_en2"].'
            )
            raise refuse(resolved, "cluster.nodes", message)
    return [f"{resolved.name('cluster.transport')} has never been run by this project; ring has."]


def check_model(resolved: ResolvedSettings, model_spec: ModelSpec) -> None:
    """Refuse a model that cannot be split across this many nodes."""
    num_nodes = len(resolved["cluster.nodes"].value)
    if model_spec.unsupported_reason:
        raise refuse(resolved, "model.name", model_spec.unsupported_reason)
    if not model_spec.shard and len(model_spec.segments) < num_nodes:
        num_segments = len(model_spec.segments)
        num_layers = len(model_spec.layers)
        fix = f"Use {num_segments} nodes." if num_segments > 1 else "Use one machine."
        cause = "" if num_segments == num_layers else ", which share more than their hidden state"
        message = (
            f"the model cannot be cut into {num_nodes}: it has {num_layers} layers{cause}. {fix}"
        )
        raise refuse(resolved, "cluster.nodes", message)


def check_start(resolved: ResolvedSettings) -> None:
    """Check what a rank needs to start but not to plan: its number, and a key beyond loopback."""
    cluster = resolved.settings.cluster
    if cluster.rank is None:
        message = "say which of them this machine is: add --rank N, where rank 0 serves."
        raise refuse(resolved, "cluster.nodes", message)
    if not cluster.key and not all(map(is_loopback, _hosts(resolved))):
        message = (
            "nodes beyond loopback need a shared secret. Set LAUNCH_CLUSTER__KEY to the same "
            "value on each, such as the output of `openssl rand -hex 32`."
        )
        raise refuse(resolved, "cluster.nodes", message)


def batches_in_flight(resolved: ResolvedSettings, hardware: Sequence[Hardware]) -> tuple[int, str]:
    """Return the value of cluster.batches, and the reason for it."""
    cluster = resolved.settings.cluster
    hosts = _hosts(resolved)
    if cluster.batches:
        return cluster.batches, ""
    if cluster.split == "tensor":
        return 1, "every node works on the same batch"
    one_machine = len(set(hosts)) == 1 or all(map(is_loopback, hosts))
    if one_machine and all(machine.backend.name != "cpu" for machine in hardware):
        return 1, "the nodes share one GPU"
    return len(hosts), "one for each node"


def _hosts(resolved: ResolvedSettings) -> list[str]:
    return [host_and_port(node["address"])[0] for node in resolved["cluster.nodes"].value]
