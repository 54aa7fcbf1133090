"""Divide memory among models. Each is guaranteed its share, whatever is loaded beside it."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

Group = tuple[str, ...]  # the names of models that are loaded together
Shares = Mapping[str, int]  # bytes by model name


def required_groups(names: Sequence[str], pinned: Collection[str]) -> list[Group]:
    """Return the groups that must fit: all pinned models, with each unpinned model in turn."""
    unpinned = [name for name in names if name not in pinned]
    groups = [
        tuple(name for name in names if name in pinned or name == extra) for extra in unpinned
    ]
    return groups or [tuple(names)]


def fitting_groups(shares: Shares, pinned: Collection[str], shareable_bytes: int) -> list[Group]:
    """Return the groups that include the pinned models, fit, and have no room for another model."""
    unpinned = [name for name in shares if name not in pinned]
    groups = []
    for count in range(len(unpinned), -1, -1):
        for chosen in combinations(unpinned, count):
            group = tuple(name for name in shares if name in pinned or name in chosen)
            left_bytes = spare_bytes(shares, group, shareable_bytes)
            is_maximal = all(shares[name] > left_bytes for name in unpinned if name not in chosen)
            if group and left_bytes >= 0 and is_maximal:
                groups.append(group)
    return groups


def spare_bytes(shares: Shares, group: Group, shareable_bytes: int) -> int:
    return shareable_bytes - sum(shares[name] for name in group)


def grow(
    shares: Shares, groups: Sequence[Group], shareable_bytes: int, caps: Shares
) -> dict[str, int]:
    """Increase all shares evenly, each until it reaches its cap or one of its groups is full."""
    grown = dict(shares)
    growing = {name for group in groups for name in group}
    while growing:
        group_limits = {
            group: spare_bytes(grown, group, shareable_bytes) // num_growing
            for group in groups
            if (num_growing := len(growing.intersection(group)))
        }
        cap_limits = {name: caps[name] - grown[name] for name in growing}
        step_bytes = max(min(*group_limits.values(), *cap_limits.values()), 0)
        for name in growing:
            grown[name] += step_bytes
        growing -= {name for name, limit_bytes in cap_limits.items() if limit_bytes <= step_bytes}
        growing -= {
            name
            for group, limit_bytes in group_limits.items()
            if limit_bytes <= step_bytes
            for name in group
        }
    return grown
