"""Downloading a picture from a host that `media.allowed_hosts` names, and from no other."""

import asyncio
import re
import ssl
from collections.abc import AsyncGenerator, Sequence
from fnmatch import fnmatchcase
from functools import cache

import httpx2

from launcher.images.encoded import BadImage
from launcher.settings.value_types import split_host

_MAX_REDIRECTS = 3
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "mlx-launcher"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
_IPV4_PATTERN = re.compile(r"[.*?]*\d[\d.*?]*")  # such as 192.168.1.*
_IPV4_HOST = re.compile(r"[\d.]+")
_PLAIN_HOST = re.compile(r"[\w.:-]+")  # a name, or an IP address with no zone
_UNTRUSTED = (
    "its host's certificate is not trusted. Send it as a data URL, or start the server with "
    "SSL_CERT_FILE set to the issuer's certificate."
)


async def fetch(address: str, allowed_hosts: Sequence[str]) -> AsyncGenerator[bytes, None]:
    """Yield the file at a URL in pieces, or raise BadImage. The caller limits its size and time.

    Each redirect is checked before it is followed. No proxy or credential of the server's is used.
    """
    try:
        url = _checked(httpx2.URL(address), allowed_hosts)
        verify = await asyncio.to_thread(_tls_context)
        async with httpx2.AsyncClient(
            headers=_HEADERS, verify=verify, trust_env=False, timeout=None
        ) as client:
            for _ in range(_MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if response.next_request:
                        url = _checked(response.next_request.url, allowed_hosts)
                        continue
                    if response.status_code != 200:
                        raise BadImage(f"its URL answered {response.status_code}. Check the URL.")
                    async for piece in response.aiter_raw():
                        yield piece
                    return
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise BadImage(_UNTRUSTED) from None
        raise BadImage(f"fetching it failed ({type(error).__name__}). Check the URL.") from None
    raise BadImage(f"its URL redirects more than {_MAX_REDIRECTS} times. Check the URL.")


def _checked(url: httpx2.URL, allowed_hosts: Sequence[str]) -> httpx2.URL:
    """Return the URL if it may be fetched. The client connects by the same parse of it."""
    if url.scheme not in _DEFAULT_PORTS or not 0 <= (url.port or 0) < 2**16:
        raise BadImage("its URL is no http:// or https:// address. Send it as a data URL.")
    host = url.raw_host.decode()
    for pattern, port in map(split_host, allowed_hosts):
        if _matches(host, pattern) and port in (None, url.port or _DEFAULT_PORTS[url.scheme]):
            return url
    raise BadImage(
        f"{url.netloc.decode()[:100]} is not in media.allowed_hosts. Send the image as a data "
        "URL, or add the host."
    )


def _matches(host: str, pattern: str) -> bool:
    """Return whether an entry of `media.allowed_hosts` covers a host.

    A wildcard must not reach text that a client chooses freely. So 192.168.1.* does not cover the
    name 192.168.1.example.com, and *.example.com not an IPv6 address whose zone ends that way.
    """
    form = _IPV4_HOST if _IPV4_PATTERN.fullmatch(pattern) else _PLAIN_HOST
    return host == pattern or bool(form.fullmatch(host) and fnmatchcase(host, pattern))


@cache
def _tls_context() -> ssl.SSLContext:
    """Load the trusted certificates, once, since that takes tens of milliseconds."""
    return httpx2.create_ssl_context()
