"""What a cluster's settings must be, and what follows from them."""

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

_BACKENDS = {"nccl": "cuda", "jaccl": "metal"}
_OF_CLUSTER = [
    f"cluster.{key}" for key in ("split", "transport", "batches", "link_port", "timeout")
]


def check_alone(merged: ResolvedSettings) -> list[str]:
    """Warnings, for a plan without nodes."""
    if merged.set_by_user("cluster.rank"):
        message = "there is no cluster here. Name the profile that has the [[cluster.nodes]]."
        raise refuse(merged, "cluster.rank", message)
    keys = [key for key in _OF_CLUSTER if merged[key].value != DECLARATIONS[key].default]
    return [f"{merged.name(key)} has no effect without cluster.nodes." for key in keys]


def check_rank(merged: ResolvedSettings) -> None:
    rank, count = merged["cluster.rank"].value or 0, len(merged["cluster.nodes"].value)
    if rank >= count:
        message = f"there is no rank {rank} among {count} nodes. Use 0 to {count - 1}."
        raise refuse(merged, "cluster.rank", message)


def check_alike(nodes: Sequence[ResolvedSettings], keys: Iterable[str]) -> None:
    """Only a node's own profile can make it differ here."""
    for key in keys:
        for rank, other in enumerate(nodes):
            if other[key].value != nodes[0][key].value:
                message = (
                    f"all nodes share this, but rank 0 has {nodes[0].name(key)} and rank {rank} "
                    f"has {other.name(key)}. Set it in the cluster's profile, and in no node's."
                )
                raise SettingsError(Problem("", key, message))


def check_ports(first: ResolvedSettings) -> None:
    """`first` is rank 0's. It has closed its own address by the time that its link opens."""
    cluster, server = first.settings.cluster, first.settings.server
    listeners = [
        (*host_and_port(node["address"].replace("localhost:", "127.0.0.1:")), cluster.name(rank))
        for rank, node in enumerate(cluster.nodes)
    ]
    host, port, _ = listeners[0]
    if cluster.link_port not in (0, port):
        listeners.append((host, cluster.link_port, first.name("cluster.link_port")))
    if server.host.lower().replace("localhost", "127.0.0.1") in (host, "0.0.0.0"):
        listeners.append((host, server.port, f"HTTP, with {first.name('server.port')},"))
    for one, other in combinations(listeners, 2):
        if one[:2] == other[:2]:
            message = f"{other[2]} needs the port of {one[2]}. Give one of them another."
            raise refuse(first, "cluster.nodes", message)


def check(merged: ResolvedSettings, hardware: Sequence[Hardware]) -> list[str]:
    """Refuses what cannot work, and returns warnings."""
    cluster, backends = merged.settings.cluster, {each.backend.name for each in hardware}
    if merged["prompt_cache.disk"].value:
        message = "a cluster keeps its prompt cache in memory only. Set this to 0."
        raise refuse(merged, "prompt_cache.disk", message)
    if len({is_loopback(host) for host in _hosts(merged)}) > 1:
        message = "other machines cannot reach a loopback address. Give every node its real one."
        raise refuse(merged, "cluster.nodes", message)
    if cluster.split == "tensor" and len(backends) > 1:
        message = f"the nodes run on {' and '.join(sorted(backends))}, not on one. Use pipeline."
        raise refuse(merged, "cluster.split", message)
    if cluster.split == "tensor" and (cluster.batches or 1) > 1:
        message = "in a tensor split every node works on the same batch. Leave this out."
        raise refuse(merged, "cluster.batches", message)
    if (cluster.batches or 1) > MAX_NODES:
        message = f"more than one for each node gains little. Use {MAX_NODES} or fewer."
        raise refuse(merged, "cluster.batches", message)
    if not (needed := _BACKENDS.get(cluster.transport)):
        return []
    if backends != {needed}:
        message = f"{cluster.transport} needs the {needed} backend on every node. Use ring."
        raise refuse(merged, "cluster.transport", message)
    if cluster.transport == "nccl" and cluster.split == "pipeline":
        message = "MLX cannot send to one rank over NCCL. Use ring, or cluster.split = tensor."
        raise refuse(merged, "cluster.transport", message)
    for rank, node in enumerate(cluster.nodes if cluster.transport == "jaccl" else ()):
        if len(node.get("devices", ())) != len(cluster.nodes):
            message = (
                f"jaccl needs `devices` for rank {rank}: its RDMA device to each rank, and "
                '"" to itself, such as ["", "rdma_en2"].'
            )
            raise refuse(merged, "cluster.nodes", message)
    return [f"{merged.name('cluster.transport')} has never been run by this project; ring has."]


def check_model(merged: ResolvedSettings, shape: ModelSpec) -> None:
    count = len(merged["cluster.nodes"].value)
    if shape.unsupported_reason:
        raise refuse(merged, "model.name", f"{shape.unsupported_reason} So it cannot be split.")
    if not shape.shard and len(shape.segments) < count:
        most = len(shape.segments)
        layers, fix = len(shape.layers), f"Use {most} nodes." if most > 1 else "Use one machine."
        cause = "" if most == layers else ", which share more than their hidden state"
        message = f"the model cannot be cut into {count}: it has {layers} layers{cause}. {fix}"
        raise refuse(merged, "cluster.nodes", message)


def check_start(merged: ResolvedSettings) -> None:
    """What only a rank that starts must have."""
    cluster = merged.settings.cluster
    if cluster.rank is None:
        message = "say which of them this machine is: add --rank N, where rank 0 serves."
        raise refuse(merged, "cluster.nodes", message)
    if not cluster.key and not all(map(is_loopback, _hosts(merged))):
        message = (
            "nodes beyond loopback need a shared secret. Set LAUNCH_CLUSTER__KEY to the same "
            "value on each, such as the output of `openssl rand -hex 32`."
        )
        raise refuse(merged, "cluster.nodes", message)


def batches_in_flight(merged: ResolvedSettings, hardware: Sequence[Hardware]) -> tuple[int, str]:
    cluster, hosts = merged.settings.cluster, _hosts(merged)
    if cluster.batches:
        return cluster.batches, ""
    if cluster.split == "tensor":
        return 1, "every node works on the same batch"
    one_machine = len(set(hosts)) == 1 or all(map(is_loopback, hosts))
    if one_machine and all(each.backend.name != "cpu" for each in hardware):
        return 1, "the nodes share one GPU"
    return len(hosts), "one for each node"


def _hosts(merged: ResolvedSettings) -> list[str]:
    return [host_and_port(node["address"])[0] for node in merged["cluster.nodes"].value]
