"""Dividing memory among models. Each gets one fixed share, whatever is loaded beside it."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

Group = tuple[str, ...]
Shares = Mapping[str, int]


def required_groups(names: Sequence[str], pinned: Collection[str]) -> list[Group]:
    """The pinned models must fit beside each of the others."""
    others = [name for name in names if name not in pinned]
    groups = [tuple(n for n in names if n in pinned or n == other) for other in others]
    return groups or [tuple(names)]


def fitting_groups(shares: Shares, pinned: Collection[str], room_bytes: int) -> list[Group]:
    """The sets that hold the pinned models and fit, and to which no model could be added."""
    others = [name for name in shares if name not in pinned]
    groups = []
    for count in range(len(others), -1, -1):
        for chosen in combinations(others, count):
            group = tuple(name for name in shares if name in pinned or name in chosen)
            spare = spare_bytes(shares, group, room_bytes)
            if group and spare >= 0 and all(shares[n] > spare for n in others if n not in chosen):
                groups.append(group)
    return groups


def spare_bytes(shares: Shares, group: Group, room_bytes: int) -> int:
    return room_bytes - sum(shares[name] for name in group)


def grow(
    shares: Shares, groups: Sequence[Group], room_bytes: int, caps: Shares | None = None
) -> dict[str, int]:
    """Add to all shares evenly, each until it reaches its cap or one of its groups is full."""
    grown = dict(shares)
    growing = {name for group in groups for name in group}
    while growing:
        by_group = {
            group: spare_bytes(grown, group, room_bytes) // count
            for group in groups
            if (count := len(growing.intersection(group)))
        }
        by_cap = {name: caps[name] - grown[name] if caps else math.inf for name in growing}
        step = int(max(min(*by_group.values(), *by_cap.values()), 0))
        for name in growing:
            grown[name] += step
        growing -= {name for name, most in by_cap.items() if most <= step}
        growing -= {name for group, most in by_group.items() if most <= step for name in group}
    return grown
