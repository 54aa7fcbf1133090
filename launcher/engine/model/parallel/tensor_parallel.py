"""One rank's slice of every layer, as the model's own `shard` cuts it.

A sum over the ranks reaches the others only once `Ranks.group` is set. So a model can be sized on
one machine, and each rank can make its own trials at start-up.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import distributed
from mlx.utils import tree_unflatten

from launcher.engine.model.patching import patch, set_private_attr

_PLAIN = {
    distributed.AllToShardedLinear: nn.Linear,
    distributed.ShardedToAllLinear: nn.Linear,
    distributed.QuantizedAllToShardedLinear: nn.QuantizedLinear,
    distributed.QuantizedShardedToAllLinear: nn.QuantizedLinear,
}
_SUMMED = (distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear)


@dataclass(eq=False)
class Ranks:
    """What the model has in place of MLX's group."""

    own: int
    count: int
    group: Any = None
    counts: Counter[str] = field(default_factory=Counter)

    def rank(self) -> int:
        return self.own

    def size(self) -> int:
        return self.count


class Summed(nn.Module):
    """A linear layer over this rank's part of the input. Its bias is added once, to the sum."""

    def __init__(self, linear: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.linear, self.offset, self.ranks = linear, linear.pop("bias", None), ranks

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.distributed.all_sum(self.linear(x), group=self.ranks)
        return y if self.offset is None else y + self.offset


def shard(model: nn.Module, rank: int, count: int) -> None:
    """Lazy. Its linear layers become plain ones again, which a backend can take over."""
    _route_collectives()
    set_private_attr(model, "ranks", ranks := Ranks(rank, count))
    model.shard(ranks)
    summed = [(path, each) for path, each in model.named_modules() if isinstance(each, _SUMMED)]
    for module in model.modules():
        set_private_attr(module, "__class__", _PLAIN.get(type(module), type(module)))
    if summed:
        model.update_modules(tree_unflatten([(path, Summed(each, ranks)) for path, each in summed]))
    model.eval()


def is_shard(model: nn.Module) -> bool:
    return isinstance(getattr(model, "ranks", None), Ranks)


@cache
def _route_collectives() -> None:
    def routed(alone: Callable[[mx.array, int], mx.array]) -> Callable[..., mx.array]:
        def around(call: Callable[..., mx.array], x: mx.array, *, group: Any, **rest: Any) -> Any:
            if not isinstance(group, Ranks):
                return call(x, group=group, **rest)
            if group.group is None:
                return alone(x, group.count)
            group.counts.update(link_transfers=1, link_bytes=x.nbytes)
            return call(x, group=group.group, **rest)

        return around

    # As if every rank had the same. A backend's trial then sees that a block does more than mix.
    patch(mx.distributed, routed(lambda x, count: x * count), "all_sum")
    patch(mx.distributed, routed(lambda x, count: mx.concatenate([x] * count)), "all_gather")
