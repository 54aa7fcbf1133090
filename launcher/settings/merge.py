"""Merge layers, keeping each key's winning value and every value that it overrode."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.settings.declarations import BUDGET_KEYS, DECLARATIONS
from launcher.settings.discovery import check_untrusted
from launcher.settings.layers import Layer, Origin, default_layer
from launcher.settings.schema import Settings
from launcher.settings.table_keys import is_table_key


@dataclass(frozen=True)
class ResolvedSettings:
    """The merged settings, with the origin of each value. Indexing gives a key's winning origin."""

    history: Mapping[str, tuple[Origin, ...]]  # by key, highest priority first

    def __getitem__(self, key: str) -> Origin:
        return self.history[key][0]

    @cached_property
    def settings(self) -> Settings:
        """The winning values as a typed `Settings` object, without their origins."""
        sections: dict[str, Any] = {}
        for key in self.history:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = self[key].value
        return Settings(**sections)

    def set_by_user(self, key: str) -> bool:
        return self[key].value is not None and not self[key].shipped

    def derive(self, key: str, value: object, reason: str) -> "ResolvedSettings":
        """Return a copy with a computed value on top, or `self` if the value would not change."""
        if self[key].value == value:
            return self
        return self.with_layer({key: Origin(value, "derived", reason, shipped=True)})

    def with_layer(self, layer: Layer) -> "ResolvedSettings":
        """Return a copy with `layer` applied on top.

        The two budget keys exclude each other, so a layer that sets one clears the other.
        """
        history = dict(self.history)
        for key, origin in layer.items():
            history[key] = (
                origin,
                *(earlier for earlier in history[key] if not _is_blank(earlier)),
            )
        for key, other_key in (BUDGET_KEYS, BUDGET_KEYS[::-1]):
            if key in layer and history[other_key][0].value is not None:
                reason = f"replaced by {key} from {layer[key].where}"
                history[other_key] = (
                    Origin(None, "derived", reason, shipped=True),
                    *history[other_key],
                )
        return ResolvedSettings(history)

    def with_fallbacks(self, layer: Layer) -> "ResolvedSettings":
        """Return a copy with `layer` beneath the other layers. It fills what they leave unset."""
        history = dict(self.history)
        for key, origin in layer.items():
            others = [earlier for earlier in history[key] if not _is_blank(earlier)]
            history[key] = (origin, *others) if self[key].value is None else (*others, origin)
        return ResolvedSettings(history)

    def name(self, key: str) -> str:
        """Format a setting for a message: its key, its value and where it was set."""
        origin = self[key]
        where = (
            origin.where
            if origin.layer != "default"
            else f"the default of {DECLARATIONS[key].flag}"
        )
        return f"{key} = {DECLARATIONS[key].show(origin.value)} ({where})"


def merge(layers: Iterable[Layer]) -> ResolvedSettings:
    """Merge layers over the defaults, lowest priority first. [models] is left to tables.py."""
    layers = list(layers)
    resolved = ResolvedSettings({key: (origin,) for key, origin in default_layer().items()})
    for layer in layers:
        resolved = resolved.with_layer(
            {key: origin for key, origin in layer.items() if not is_table_key(key)}
        )
    check_untrusted(layers, resolved.history)
    return resolved


def _is_blank(origin: Origin) -> bool:
    """Return whether an origin only says "unset" on our behalf, and so is not worth listing."""
    return origin.value is None and origin.shipped
