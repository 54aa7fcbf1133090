"""Restrict config files that were discovered, rather than named with --config.

No discovered file may expose the server or trust remote code. ./launch.toml, in the working folder,
is also *untrusted*, since it may have come with a cloned repository. So it must not replace a key,
choose where prompts are written, or choose code to run.
"""

from collections.abc import Mapping, Sequence

from launcher.errors import Problem, SettingsError
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.layers import Layer, Origin
from launcher.settings.schema import is_loopback
from launcher.settings.table_keys import is_table_key, split_key

_NEVER_TURNED_ON = (
    "model.trust_remote_code",
    "server.allow_unauthenticated",
    "server.cors_origins",
    "server.allowed_hosts",
    "media.allowed_hosts",
    "cluster.nodes",
)
_NEVER_FROM_WORKING_FOLDER = ("prompt_cache.dir", "cluster.key")


def check_discovered(layer: Layer) -> None:
    """Raise if a discovered file sets a forbidden value, even one that a higher layer overrides."""
    problems = []
    for key, origin in layer.items():
        setting = split_key(key)[1] or key  # without the prefix of a [models.NAME] table
        if (
            (setting in _NEVER_TURNED_ON and origin.value)
            or (setting in _NEVER_FROM_WORKING_FOLDER and origin.untrusted)
            or (setting == "server.host" and not is_loopback(origin.value))
        ):
            secret = DECLARATIONS[setting].option.secret
            problems.append(
                _problem(origin, key, "set this" if secret else f"set this to {origin.value!r}")
            )
    if problems:
        raise SettingsError(*problems)


def check_untrusted(layers: Sequence[Layer], history: Mapping[str, Sequence[Origin]]) -> None:
    """Raise if a value from ./launch.toml is unsafe in combination with the other layers."""
    api_key, *overridden = history["server.api_key"]
    if api_key.untrusted:
        for origin in overridden:
            if origin.value not in (None, api_key.value):
                action = f"replace the key from {origin.where}"
                raise SettingsError(_problem(api_key, "server.api_key", action))
        if not is_loopback(history["server.host"][0].value):
            action = "choose the key of a server that other machines can reach"
            raise SettingsError(_problem(api_key, "server.api_key", action))

    trust = history["model.trust_remote_code"][0]
    # --trust-remote-code covers the models in ./launch.toml only if no other layer names a model.
    # Otherwise the user may have meant the flag for that other model.
    if not trust.value or (
        trust.layer == "cli" and not any(map(_is_trusted_and_names_model, layers))
    ):
        return
    for key in ("model.name", "model.draft"):
        model = history[key][0]
        if model.untrusted and model.value:
            action = f"choose a model while {trust.where} lets models run their own code"
            raise SettingsError(_problem(model, key, action))


def _is_trusted_and_names_model(layer: Layer) -> bool:
    """Return whether the layer names a model, and is not from a discovered ./launch.toml."""
    return any(
        (key == "model.name" or is_table_key(key)) and not origin.untrusted
        for key, origin in layer.items()
    )


def _problem(origin: Origin, key: str, action: str) -> Problem:
    fix = "If you trust the file, name it with --config. Otherwise remove that line."
    return Problem(origin.where, key, f"a discovered file may not {action}. {fix}")
