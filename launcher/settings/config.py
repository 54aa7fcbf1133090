"""The config files: the user's own, and over it the named one or ./launch.toml."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from platformdirs import user_config_path

from launcher.settings.discovery import check_discovered
from launcher.settings.documents import read_document
from launcher.settings.layers import Layer, parse_layer

LOCAL_CONFIG = "launch.toml"


def config_layers(named: Path | None, discover: bool, environ: Mapping[str, str]) -> list[Layer]:
    layers = []
    user_config = _user_config(environ)
    local_config = Path(LOCAL_CONFIG).absolute()
    if discover and user_config.is_file():
        layers.append(_read(user_config))
    if discover and not named and local_config.is_file():
        entries = _read(local_config).items()
        layers.append({key: replace(origin, untrusted=True) for key, origin in entries})
    for layer in layers:
        check_discovered(layer)
    return [*layers, _read(named.expanduser())] if named else layers


def is_config_path(path: Path, environ: Mapping[str, str]) -> bool:
    """Tell whether later commands would read a file at `path` as a config file, unasked."""
    path = path.expanduser()
    if path.name.lower() == LOCAL_CONFIG:  # a Mac's file system ignores case
        return True
    configs = (_user_config(environ), Path(LOCAL_CONFIG))
    return os.path.realpath(path) in [os.path.realpath(config) for config in configs]


def _user_config(environ: Mapping[str, str]) -> Path:
    home = environ.get("XDG_CONFIG_HOME")
    folder = Path(home, "mlx-launcher") if home else user_config_path("mlx-launcher")
    return folder / "config.toml"


def _read(path: Path) -> Layer:
    entries = ((key, raw, str(path)) for key, raw in read_document(path).items())
    return parse_layer("config", entries, folder=path.parent)
