"""Find a running server from the command line's settings, and talk to it."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

import click

from launcher.cli.options import PlanCommand, given_value
from launcher.errors import LaunchError
from launcher.settings.config import config_layers
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.layers import PROFILE_VARIABLE, Layer, environment_layers, flag_layer
from launcher.settings.merge import ResolvedSettings, merge
from launcher.settings.profiles import load_profile

ADDRESS_KEYS = ("server.host", "server.port")
KEY_VARIABLE = DECLARATIONS["server.api_key"].variable

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a server that listens on every address
_GET_TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.25


class ClientCommand(PlanCommand):
    """Accepts only the settings that locate a server and authenticate to it."""

    left_out = ("only", *(DECLARATIONS.keys() - {*ADDRESS_KEYS, "server.api_key"}))


class NoServer(LaunchError):
    """Nothing answers at an address."""


class Refusal(LaunchError):
    """The server answered a request with an error."""

    def __init__(self, error: Mapping[str, Any]) -> None:
        super().__init__(error.get("message"))
        self.code = error.get("code")


@dataclass(frozen=True)
class RunningServer:
    """The address and key of a `launch` server. Requests never go through a proxy."""

    host: str
    port: int
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def at(cls, host: str, port: int, api_key: str | None) -> "RunningServer":
        """Return the server that was told to listen on `host`."""
        return cls(_LOOPBACK.get(host, host), port, api_key)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    def document(self, name: str) -> dict[str, Any]:
        """Return the server's `status` or `plan`, or raise with the reason that there is none."""
        try:
            with closing(self._request(f"/v1/{name}")) as connection:
                response = connection.getresponse()
                text = response.read()
        except (OSError, HTTPException, ValueError) as error:
            raise NoServer(
                f"No server answers at {self.url} ({error}). Start one with `launch serve MODEL`, "
                "or give its --port."
            ) from None
        if response.status == 401:
            raise LaunchError(f"{self.url} needs its API key. Give it as {KEY_VARIABLE}.")
        with suppress(ValueError):
            document = json.loads(text)
            if isinstance(document, dict) and {"schema", "models"} <= {*document}:
                return document
        raise LaunchError(
            f"{self.url} gives no {name} (HTTP {response.status}). It is another program, or an "
            "older `launch`."
        )

    def is_starting(self) -> bool:
        """Return whether a server that we just started has yet to listen, or to load its model."""
        try:
            return bool(self.document("status")["state"] == "loading")
        except NoServer:
            return True

    def wait_until_started(self) -> dict[str, Any]:
        """Wait while the server loads its first model, and return its status."""
        status = self.document("status")
        if status["state"] == "loading":
            click.echo(f"Waiting for {self.url} to load its model.", err=True)
        while status["state"] == "loading":
            time.sleep(POLL_SECONDS)
            status = self.document("status")
        return status

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the chunks of a streamed response. Closing the iterator cancels the request."""
        data = json.dumps({**body, "stream": True}).encode()
        try:
            with (
                closing(self._request(path, data)) as connection,
                connection.getresponse() as response,
            ):
                yield from _read_chunks(response)
        except (OSError, HTTPException, ValueError) as error:
            raise NoServer(f"The connection to {self.url} failed ({error}).") from None

    def _request(self, path: str, data: bytes | None = None) -> HTTPConnection:
        """Send a GET, or a POST of `data`. A POST has no time limit: its prompt may be long."""
        timeout = None if data else _GET_TIMEOUT_SECONDS
        connection = HTTPConnection(self.host, self.port, timeout=timeout)
        headers = {"Content-Type": b"application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}".encode()
        connection.request("POST" if data else "GET", path, data, headers)
        return connection


def _read_chunks(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    if response.status != 200:
        raise Refusal(json.load(response)["error"])
    for line in response:
        if not line.startswith(b"data:"):
            continue
        if line[5:].strip() == b"[DONE]":
            return
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            raise Refusal(chunk["error"])
        yield chunk
    raise HTTPException("the answer ended early")


def user_layers(flags: Mapping[str, object] | None = None) -> list[Layer]:
    """Return the user's layers of settings, with `flags` added to those of the command line.

    No plan is made: that probes the machine, which would take memory from the running server.
    """
    profile_name = given_value("profile") or os.getenv(PROFILE_VARIABLE)
    profiles = load_profile(profile_name, "--profile").chain if profile_name else ()
    config = given_value("config")
    given = {key: value for key in DECLARATIONS if (value := given_value(key)) is not None}
    return [
        *(profile.layer for profile in profiles),
        *config_layers(Path(config) if config else None, not given_value("no_config"), os.environ),
        *environment_layers(os.environ),
        flag_layer({**given, **(flags or {})}),
    ]


def configured_server(resolved: ResolvedSettings) -> RunningServer:
    """Return the server at the address where `launch serve` would listen with these settings."""
    settings = resolved.settings.server
    return RunningServer.at(settings.host, settings.port, settings.api_key)


def known_servers(resolved: ResolvedSettings) -> list[RunningServer]:
    """Return the server at the address that the user set, or else this user's running servers.

    The default port is not tried blindly, since it may be another program's or another user's.
    """
    from launcher.instances import live_instances

    configured = configured_server(resolved)
    if any(map(resolved.set_by_user, ADDRESS_KEYS)) and configured.port:
        return [configured]
    servers = [
        RunningServer.at(instance.host, instance.port, configured.api_key)
        for instance in live_instances(os.environ)
        if instance.port
    ]
    return sorted(servers, key=lambda server: server.port != configured.port)


def find_server() -> RunningServer:
    """Return the server at the configured address, or else this user's only one."""
    resolved = merge(user_layers())
    configured = configured_server(resolved)
    servers = known_servers(resolved) or [configured]
    if len(servers) > 1 and servers[0].port != configured.port:
        ports = " and ".join(str(server.port) for server in servers)
        raise click.UsageError(f"Servers are running on the ports {ports}. Choose with --port.")
    return servers[0]


def text_models(plan: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the settings of each model that generates text in a /v1/plan, the default first."""
    models = plan["models"] or {plan["model"]["name"]: {**plan, **plan["model"], "default": True}}
    return {
        name: model["settings"]
        for name, model in sorted(models.items(), key=lambda item: not item[1]["default"])
        if model.get("task", "generate") == "generate"
    }
