"""Build the settings layers for one node of a cluster.

From lowest to highest priority: the shipped profiles that the node's profile extends, the cluster's
profile files, the node's profile files, the node's entry in `cluster.nodes`, and then config files,
environment variables and flags.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.settings.layers import Layer, Origin
from launcher.settings.profiles import Profile, load_profile

_SHARED_SECTIONS = ("model.", "kv.", "batch.", "prompt_cache.", "cluster.")
_PER_NODE_KEYS = (
    *("model.trust_remote_code", "model.chat_template"),
    *("cluster.rank", "cluster.key", "cluster.link_port"),
)


def is_shared(key: str) -> bool:
    """Return whether all nodes must agree on a setting. Any other setting is per machine."""
    return key.startswith(_SHARED_SECTIONS) and key not in _PER_NODE_KEYS


def declared_profile(cluster: Profile, nodes: Origin, rank: int) -> Profile:
    """Return the profile that a node's entry names, or else the cluster's profile.

    `nodes` is the value of `cluster.nodes` with its source. A relative path is resolved against the
    folder of the file that lists the nodes.
    """
    if not (name := nodes.value[rank].get("profile")):
        return cluster
    folder = Path(nodes.where).parent if nodes.layer in ("profile", "config") else Path()
    return load_profile(name, nodes.where, folder, "cluster.nodes")


def node_profile(cluster: Profile, declared: Profile) -> Profile:
    """Return a node's profile chain: its shipped profiles, the cluster's files, then its files."""
    files = {link.path.resolve(): link for link in (*cluster.chain, *declared.chain)}
    chain = [link for link in declared.chain if link.shipped]
    chain += [link for link in files.values() if not link.shipped]
    profile = chain[0]
    for child in chain[1:]:
        profile = replace(child, parent=profile)
    return profile


def node_layers(
    layers: Sequence[Layer], nodes: Origin, rank: int, is_local: bool
) -> tuple[Layer, ...]:
    """Return the layers above the profile for the node with this rank.

    `is_local` says that the node is this machine. Another node gets only the shared settings from
    `layers`, since this machine's config files, variables and flags do not describe its memory.
    """
    entry: Layer = {}
    if gib := nodes.value[rank].get("budget_gib"):
        entry["memory.budget_gib"] = Origin(gib, nodes.layer, f"rank {rank} in {nodes.where}")
    if is_local:
        return (entry, *layers)
    trust_key = "model.trust_remote_code"  # we size that node's layers, which may run model code
    shared_layers = [
        {key: origin for key, origin in layer.items() if is_shared(key) or key == trust_key}
        for layer in layers
    ]
    return (
        entry,
        *shared_layers,
        {"cluster.rank": Origin(rank, "derived", "its place in cluster.nodes", shipped=True)},
    )
