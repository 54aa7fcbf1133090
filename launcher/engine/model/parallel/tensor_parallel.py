"""Tensor parallelism: keep one rank's slice of every layer, as the model's own `shard` cuts it.

Collectives reach the other ranks only once `Ranks.group` is set. So a model can be sized on one
machine, and each rank can run its start-up checks by itself.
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

_PLAIN_CLASSES = {
    distributed.AllToShardedLinear: nn.Linear,
    distributed.ShardedToAllLinear: nn.Linear,
    distributed.QuantizedAllToShardedLinear: nn.QuantizedLinear,
    distributed.QuantizedShardedToAllLinear: nn.QuantizedLinear,
}
_ROW_PARALLEL = (distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear)


@dataclass(eq=False)
class Ranks:
    """Stands in for MLX's distributed group inside the model."""

    own_rank: int
    world_size: int
    group: Any = None  # MLX's real group, once the ranks are connected
    counts: Counter[str] = field(default_factory=Counter)  # transfers and their bytes

    def rank(self) -> int:
        return self.own_rank

    def size(self) -> int:
        return self.world_size


class RowParallelLinear(nn.Module):
    """A linear layer over this rank's slice of the input. The bias is added after the all-sum."""

    def __init__(self, linear: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.linear = linear
        self.offset = linear.pop("bias", None)
        self.ranks = ranks

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.distributed.all_sum(self.linear(x), group=self.ranks)
        return y if self.offset is None else y + self.offset


def shard(model: nn.Module, rank: int, world_size: int) -> None:
    """Shard the model lazily, and make its linear layers plain again so a backend can take them."""
    _route_collectives()
    ranks = Ranks(rank, world_size)
    set_private_attr(model, "ranks", ranks)
    model.shard(ranks)
    row_parallel = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, _ROW_PARALLEL)
    ]
    for module in model.modules():
        set_private_attr(module, "__class__", _PLAIN_CLASSES.get(type(module), type(module)))
    if row_parallel:
        model.update_modules(
            tree_unflatten(
                [(path, RowParallelLinear(module, ranks)) for path, module in row_parallel]
            )
        )
    model.eval()


def is_shard(model: nn.Module) -> bool:
    return isinstance(getattr(model, "ranks", None), Ranks)


@cache
def _route_collectives() -> None:
    """Patch MLX's collectives, once, to accept `Ranks` as their group."""

    def routed(simulate: Callable[[mx.array, int], mx.array]) -> Callable[..., mx.array]:
        def around(
            call: Callable[..., mx.array], x: mx.array, *, group: Any, **options: Any
        ) -> Any:
            if not isinstance(group, Ranks):
                return call(x, group=group, **options)
            if group.group is None:
                return simulate(x, group.world_size)
            group.counts.update(link_transfers=1, link_bytes=x.nbytes)
            return call(x, group=group.group, **options)

        return around

    # Until the ranks are connected, act as if each had the same values. The result then differs
    # from the input, so a backend's pattern matching sees that the block has a collective in it.
    patch(mx.distributed, routed(lambda x, world_size: x * world_size), "all_sum")
    patch(
        mx.distributed, routed(lambda x, world_size: mx.concatenate([x] * world_size)), "all_gather"
    )
