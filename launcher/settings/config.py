"""Find and read config files: the user's config.toml, and ./launch.toml or the --config file."""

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
    """Return a layer for each config file, lowest priority first.

    `named` is the file given with --config, which replaces ./launch.toml. With `discover`, the
    files that were not named are read too, under the limits in discovery.py.
    """
    layers = []
    user_config = user_config_file(environ)
    local_config = Path(LOCAL_CONFIG).absolute()
    if discover and user_config.is_file():
        layers.append(_read_layer(user_config))
    if discover and not named and local_config.is_file():
        entries = _read_layer(local_config).items()
        layers.append({key: replace(origin, untrusted=True) for key, origin in entries})
    for layer in layers:
        check_discovered(layer)
    return [*layers, _read_layer(named.expanduser())] if named else layers


def is_config_path(path: Path, environ: Mapping[str, str]) -> bool:
    """Return whether later commands would discover `path` and read it as a config file."""
    path = path.expanduser()
    if path.name.lower() == LOCAL_CONFIG:  # a Mac's file system ignores case
        return True
    configs = (user_config_file(environ), Path(LOCAL_CONFIG))
    return os.path.realpath(path) in [os.path.realpath(config) for config in configs]


def user_config_file(environ: Mapping[str, str]) -> Path:
    home = environ.get("XDG_CONFIG_HOME")
    folder = Path(home, "mlx-launcher") if home else user_config_path("mlx-launcher")
    return folder / "config.toml"


def _read_layer(path: Path) -> Layer:
    entries = ((key, raw, str(path)) for key, raw in read_document(path).items())
    return parse_layer("config", entries, folder=path.parent)
