"""The layers merged: for each key, the winning value and every value that it overrode."""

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
    history: Mapping[str, tuple[Origin, ...]]  # the winner first

    def __getitem__(self, key: str) -> Origin:
        return self.history[key][0]

    @cached_property
    def settings(self) -> Settings:
        sections: dict[str, Any] = {}
        for key in self.history:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = self[key].value
        return Settings(**sections)

    def set_by_user(self, key: str) -> bool:
        return self[key].value is not None and not self[key].shipped

    def derive(self, key: str, value: object, reason: str) -> "ResolvedSettings":
        """A copy in which a computed value wins, unless the setting has that value already."""
        if self[key].value == value:
            return self
        return self.under({key: Origin(value, "derived", reason, shipped=True)})

    def under(self, layer: Layer) -> "ResolvedSettings":
        """A copy with a higher layer on top. Its choice of budget replaces one of either kind."""
        history = dict(self.history)
        for key, origin in layer.items():
            history[key] = (origin, *(old for old in history[key] if not _is_blank(old)))
        for key, rival in (BUDGET_KEYS, BUDGET_KEYS[::-1]):
            if key in layer and history[rival][0].value is not None:
                reason = f"replaced by {key} from {layer[key].where}"
                history[rival] = (Origin(None, "derived", reason, shipped=True), *history[rival])
        return ResolvedSettings(history)

    def name(self, key: str) -> str:
        """A setting as a message cites it: the key, the value and where it was set."""
        origin = self[key]
        where = (
            origin.where
            if origin.layer != "default"
            else f"the default of {DECLARATIONS[key].flag}"
        )
        return f"{key} = {DECLARATIONS[key].show(origin.value)} ({where})"


def merge(layers: Iterable[Layer]) -> ResolvedSettings:
    """Merge layers, lowest first, over the defaults. `tables.py` reads their [models]."""
    layers = list(layers)
    merged = ResolvedSettings({key: (origin,) for key, origin in default_layer().items()})
    for layer in layers:
        merged = merged.under({k: origin for k, origin in layer.items() if not is_table_key(k)})
    check_untrusted(layers, merged.history)
    return merged


def _is_blank(origin: Origin) -> bool:
    return origin.value is None and origin.shipped
