"""`launch status`: query a running server."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from launcher.cli.options import PlanCommand, given_value, json_option
from launcher.errors import LaunchError
from launcher.settings.config import config_layers
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.layers import PROFILE_VARIABLE, environment_layers, flag_layer
from launcher.settings.merge import merge
from launcher.settings.profiles import load_profile
from launcher.settings.schema import ServerSettings

_KEYS = ("server.host", "server.port", "server.api_key")
_WATCH_SECONDS = 1
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a server that listens on every address


class _StatusCommand(PlanCommand):
    """Accepts only the settings that locate a server and authenticate to it."""

    left_out = ("only", *(key for key in DECLARATIONS if key not in _KEYS))


@click.command(cls=_StatusCommand)
@click.option("--watch", is_flag=True, help="Show it anew every second, until Ctrl-C.")
@json_option
def status(watch: bool, as_json: bool) -> None:
    """Show a running server's models, memory and requests.

    The server's address and key come from the same settings as for `launch serve`.
    """
    from launcher.cli.status_view import print_status

    def show(document: dict[str, Any]) -> None:
        if as_json:
            click.echo(json.dumps(document, indent=None if watch else 2))
            return
        if watch:
            click.clear()
        print_status(document)

    server = _server_settings()
    show(_fetch_status(server))
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(_WATCH_SECONDS)
            try:
                show(_fetch_status(server))
            except LaunchError as error:  # the server may be restarting
                click.echo(str(error), err=True)


def _server_settings() -> ServerSettings:
    """Return the server's settings from the layers alone, without making a plan.

    Planning probes the machine, which would take memory from the running server.
    """
    profile_name = given_value("profile") or os.getenv(PROFILE_VARIABLE)
    config = given_value("config")
    flags = {key: value for key in _KEYS if (value := given_value(key)) is not None}
    layers = [
        *(
            profile.layer
            for profile in (load_profile(profile_name, "--profile").chain if profile_name else ())
        ),
        *config_layers(Path(config) if config else None, not given_value("no_config"), os.environ),
        *environment_layers(os.environ),
        flag_layer(flags),
    ]
    return merge(layers).settings.server


def _fetch_status(server: ServerSettings) -> dict[str, Any]:
    """Return the server's /v1/status document, or raise with the reason that there is none."""
    from launcher.tuning.client import Client

    host = _LOOPBACK.get(server.host, server.host)
    url = f"http://[{host}]:{server.port}" if ":" in host else f"http://{host}:{server.port}"
    code, text = Client(url, server.api_key).get("/v1/status")
    if not code:
        raise LaunchError(f"No server answers at {url} ({text}). Start one, or give its --port.")
    if code == 401:
        raise LaunchError(f"{url} needs its API key. Give it as LAUNCH_SERVER__API_KEY.")
    with suppress(ValueError):
        document = json.loads(text)
        if isinstance(document, dict) and {"schema", "models"} <= {*document}:
            return document
    raise LaunchError(
        f"{url} gives no status (HTTP {code}). It is another program, or an older `launch`."
    )
