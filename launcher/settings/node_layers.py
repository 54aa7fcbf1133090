"""The settings of one node of a cluster.

From the lowest: the shipped profiles that it extends, the cluster's own profile files, its own
profile files, its entry in the list, and the config files, variables and flags.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.settings.layers import Layer, Origin
from launcher.settings.profiles import Profile, load_profile

_SHARED_SECTIONS = ("model.", "kv.", "batch.", "prompt_cache.", "cluster.")
_PRIVATE = ("model.trust_remote_code", "cluster.rank", "cluster.key", "cluster.link_port")


def is_shared(key: str) -> bool:
    """Whether all nodes must agree on a setting. The others belong to one machine."""
    return key.startswith(_SHARED_SECTIONS) and key not in _PRIVATE


def declared_profile(cluster: Profile, nodes: Origin, rank: int) -> Profile:
    """The profile that describes a node's hardware. A relative path starts at the list's file."""
    if not (name := nodes.value[rank].get("profile")):
        return cluster
    folder = Path(nodes.where).parent if nodes.layer in ("profile", "config") else Path()
    return load_profile(name, nodes.where, folder, "cluster.nodes")


def node_profile(cluster: Profile, declared: Profile) -> Profile:
    """The node's profile, with the cluster's files put in above the shipped ones."""
    files = {each.path.resolve(): each for each in (*cluster.chain, *declared.chain)}
    chain = [each for each in declared.chain if each.shipped]
    chain += [each for each in files.values() if not each.shipped]
    profile = chain[0]
    for child in chain[1:]:
        profile = replace(child, parent=profile)
    return profile


def node_layers(layers: Sequence[Layer], nodes: Origin, rank: int, own: bool) -> tuple[Layer, ...]:
    """A machine's own config files, variables and flags say nothing of another's memory."""
    entry: Layer = {}
    if gib := nodes.value[rank].get("budget_gib"):
        entry["memory.budget_gib"] = Origin(gib, nodes.layer, f"rank {rank} in {nodes.where}")
    if own:
        return (entry, *layers)
    trust = "model.trust_remote_code"  # without which the model could not be sized here
    kept = [{k: v for k, v in layer.items() if is_shared(k) or k == trust} for layer in layers]
    return (entry, *kept, {"cluster.rank": Origin(rank, "derived", "its place", shipped=True)})
