"""The config files: the user's own, and over it the named one or ./launch.toml."""

from collections.abc import Mapping
from pathlib import Path

from platformdirs import user_config_path

from launcher.errors import Problem, SettingsError
from launcher.settings.documents import read_document
from launcher.settings.layers import Layer, parse_layer
from launcher.settings.schema import is_loopback
from launcher.settings.table_keys import split_key

LOCAL_CONFIG = "launch.toml"


def config_layers(named: Path | None, discover: bool, environ: Mapping[str, str]) -> list[Layer]:
    home = environ.get("XDG_CONFIG_HOME")
    own = (Path(home, "mlx-launcher") if home else user_config_path("mlx-launcher")) / "config.toml"
    found = [own] if named else [own, Path(LOCAL_CONFIG).absolute()]
    layers = [_restrict(_read(path)) for path in found if discover and path.is_file()]
    return [*layers, _read(named.expanduser())] if named else layers


def _read(path: Path) -> Layer:
    entries = ((key, raw, str(path)) for key, raw in read_document(path).items())
    return parse_layer("config", entries, folder=path.parent)


def _restrict(layer: Layer) -> Layer:
    """A file that nobody named may have come with a download, so it opens no door."""
    doors = (
        "model.trust_remote_code",
        "server.allow_unauthenticated",
        "server.cors_origins",
        "cluster.nodes",
    )
    problems = [
        Problem(
            origin.where,
            key,
            f"a discovered file may not set this to {origin.value!r}. "
            "Name the file with --config, or use the flag.",
        )
        for key, origin in layer.items()
        if ((split_key(key)[1] or key) in doors and origin.value)
        or (key == "server.host" and not is_loopback(origin.value))
    ]
    if problems:
        raise SettingsError(*problems)
    return layer
