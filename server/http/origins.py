"""Keep web pages out of the server by checking the `Host` and `Origin` headers.

A browser lets any page POST to any address, and says which page did in `Origin`. A page can also
point its own name at this machine (DNS rebinding) and read the answers. `Host` then has that name.
"""

import ipaddress
import logging
import re
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.settings.schema import ServerSettings, is_loopback
from server.api.common.errors import ApiError
from server.http.middleware import send_error

# Public DNS answers for none of these, so no web site can rebind them.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_PRIVATE_NETWORK_NAMES = ("*.local", "*.internal", "*.home.arpa")

_HOST_HEADER = re.compile(r"(?P<name>\[[0-9a-f:.]+(%[\w.-]+)?\]|[\w.*-]+?)\.?(:\d*)?", re.ASCII)
_MAX_QUOTED_CHARACTERS = 200

log = logging.getLogger("launcher")


def origin_regex(settings: ServerSettings) -> str:
    """Return a regular expression for the origins in `server.cors_origins`."""
    return _wildcard_regex(origin.rstrip("/") for origin in settings.cors_origins)


class CheckHostAndOrigin:
    """Answer 403 to a request whose `Host` or `Origin` the settings do not allow."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._origins = re.compile(origin_regex(settings))
        # A rebinding page has no API key, so a key is enough unless the user lists hosts too.
        self._checks_host = bool(settings.allowed_hosts) or not settings.api_key
        self._serves_network = not is_loopback(settings.host)
        names = [*_LOCAL_NAMES, settings.host, *settings.allowed_hosts]
        if self._serves_network:
            names += [*_PRIVATE_NETWORK_NAMES, socket.gethostname()]
        self._hosts = re.compile(_wildcard_regex(filter(None, map(_name_in_setting, names))))
        self._last_refusal = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        if refusal is None:
            await self._app(scope, receive, send)
            return
        if str(refusal) != self._last_refusal:  # a browser hides the response from its page
            self._last_refusal = str(refusal)
            log.warning("%s", refusal)
        await send_error(refusal, scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        hosts = [host for host in headers.getlist("host") if host]
        for host in hosts:
            if self._checks_host and not self._allows_host(host):
                message = (
                    f"The host {_quote(host)} is not allowed. If it is a name of this server, "
                    "add it to server.allowed_hosts (--allowed-hosts)."
                )
                return ApiError(403, "host_not_allowed", message)
        for origin in headers.getlist("origin"):
            if not self._origins.fullmatch(origin) and not _is_same_origin(origin, hosts):
                message = (
                    f"Requests from the origin {_quote(origin)} are not allowed. If you trust "
                    "that page or app, add it to server.cors_origins (--cors-origins)."
                )
                return ApiError(403, "origin_not_allowed", message)
        return None

    def _allows_host(self, host: str) -> bool:
        name = _host_name(host)
        if name is None:
            return False
        is_bare_name = "." not in name  # a machine on the network, or a Compose service
        if _is_ip_address(name) or (self._serves_network and is_bare_name):
            return True
        return self._hosts.fullmatch(name) is not None


def _host_name(host: str) -> str | None:
    """Return a `Host` header's name in lower case, without its port or a trailing dot."""
    match = _HOST_HEADER.fullmatch(host.lower())
    return match["name"] if match else None


def _name_in_setting(value: str) -> str | None:
    """Return the name in an entry of `server.allowed_hosts`, which may be a pasted URL."""
    without_scheme = value.rpartition("://")[2]
    return _host_name(without_scheme.partition("/")[0])


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _is_same_origin(origin: str, hosts: list[str]) -> bool:
    """Return whether the page came from this server's own address, as behind a reverse proxy."""
    return any(
        origin.lower() in (f"http://{host}".lower(), f"https://{host}".lower()) for host in hosts
    )


def _wildcard_regex(patterns: Iterable[str]) -> str:
    """Match any of the patterns, in which only `*` is special: IPv6 addresses have brackets."""
    alternatives = [".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns]
    return f"(?i:{'|'.join(alternatives)})"


def _quote(header: str) -> str:
    return ascii(header[:_MAX_QUOTED_CHARACTERS])
