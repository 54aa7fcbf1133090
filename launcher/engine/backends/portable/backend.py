"""The backend that takes every layer."""

from collections.abc import Sequence

import mlx.nn as nn

from launcher.engine.backends.portable.pages import PageStore
from launcher.engine.backends.portable.slots import SlotStore
from launcher.engine.model.backend import Declined, Forward, StateStore, StoreType
from launcher.engine.model.layers import Layer, LayerKind, Structure

_STORES: dict[LayerKind, StoreType] = {
    "attention": PageStore,
    "latent": PageStore,
    "recurrent": SlotStore,
    "opaque": SlotStore,
}


class PortableBackend:
    prefers_packed = False

    def prepare(self, model: nn.Module, structure: Structure) -> None:
        """The model's own products are the stock ones."""

    def store_for(self, layer: Layer) -> StoreType:
        return _STORES[layer.kind]

    def replay(self, forward: Forward, stores: Sequence[StateStore]) -> Declined:
        return Declined("its operations depend on each row's length")
