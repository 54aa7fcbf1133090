"""Loading pictures from bodies, and from a web server that the tests run on the loopback."""

import asyncio
import base64
import json
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from launcher.images import decoding
from launcher.images.encoded import BadImage
from launcher.memory.image_decoding import DecodeLimits
from launcher.memory.image_layouts import GridLayout
from launcher.settings.sizes import MIB
from server.api.common.image_parts import ImageParts
from server.api.common.media import MediaFilter
from server.http.payloads import PayloadFile
from server.requests.image_fetcher import _checked, _tls_context
from server.requests.image_loader import ImageLoader, locate
from tests.support.bodies import CHAT, MESSAGES, RESPONSES
from tests.support.pictures import body_of, image_part, noise, saved, url_of, user

LAYOUT = GridLayout(
    marker="<i>", image_token="<i>", image_token_id=1, cell=8, min_pixels=64, max_pixels=2**21
)
LIMITS = DecodeLimits(LAYOUT, 2048, 12 * MIB)
FILE = saved(noise())
RGB = noise().tobytes()


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        page, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(page, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with suppress(OSError):
            if page == "/slow":
                self.server.done.wait(30)
            self.wfile.write(bytes(4 * MIB) if page == "/large" else FILE)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        server.done = threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture
def unvisited():
    """The address of a socket of ours. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def load_body(text, loader, cache_salt=""):
    """Take a body's JSON through the filter, as a server does, and load its pictures."""

    async def stayed():
        return False

    with closing(PayloadFile()) as file:
        media = MediaFilter(file)
        data = text.encode()
        kept = b"".join(media.feed(data[start : start + 97]) for start in range(0, len(data), 97))
        (entries,) = json.loads(kept + media.finish()).values()
        parts = ImageParts([entry["content"] for entry in entries], 9)
        sources = [locate(source, file) for source in parts.sources]
        return asyncio.run(loader.load(sources, file, stayed, cache_salt))


def load(url, allowed_hosts=()):
    body = body_of(CHAT, user(CHAT, image_part(CHAT, url)))
    (result,) = load_body(json.dumps(body), ImageLoader(LIMITS, allowed_hosts))
    return result if isinstance(result, str) else result.hash


HASH = decoding.decode(FILE, LIMITS).hash


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_picture_survives_any_spelling_of_its_json(route, monkeypatch):
    monkeypatch.setattr("server.http.payloads._READ_BYTES", 101)
    wrapped = "data:image/jpeg;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n")
    as_text = url_of(FILE).replace("image/png", "text/plain")
    parts = [image_part(route, url) for url in (url_of(FILE), wrapped, as_text)]
    body = body_of(route, user(route, *parts))
    loader = ImageLoader(LIMITS, ())
    escaped = json.dumps(body).replace("/", r"\/").replace("+", r"\u002B")
    for text in (json.dumps(body), json.dumps(body, sort_keys=True), escaped):
        assert [pixels.rgb() for pixels in load_body(text, loader)] == [RGB] * 3


def test_a_history_is_decoded_once(monkeypatch):
    decoded = []
    decode = decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: decoded.append(1) or decode(*args))
    loader = ImageLoader(LIMITS, ())
    entries = []
    for seed in range(3):
        entries.append(user(CHAT, saved(noise(seed))))
        pictures = load_body(json.dumps(body_of(CHAT, *entries)), loader)
    assert len(decoded) == 3
    assert [pixels.rgb() for pixels in pictures] == [noise(seed).tobytes() for seed in range(3)]


def test_salts_share_no_decoded_picture():
    loader = ImageLoader(LIMITS, ())
    text = json.dumps(body_of(CHAT, user(CHAT, FILE)))
    pictures = [load_body(text, loader, salt)[0] for salt in ("", "one", "two", "one")]
    assert len({pixels.place for pixels in pictures}) == 3
    assert pictures[1] is pictures[3]
    assert [pixels.rgb() for pixels in pictures] == [RGB] * 4


def test_a_path_is_never_opened(tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(FILE)
    for url in (str(path), path.as_uri()):
        assert "opens no path" in load(url, ["*"])


def test_only_allowed_hosts_are_connected_to(web, unvisited, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://{unvisited}")
    assert "not in media.allowed_hosts" in load(f"http://{unvisited}/")
    for url in (
        f"http://{unvisited}/",
        f"http://{web.host}@{unvisited}/",
        f"http://{web.host}/to?http://{unvisited}/",
    ):
        assert load(url, [web.host]).startswith(f"{unvisited} is not in media.allowed_hosts")
    for allowed in (web.host, "127.0.0.1", f"http://{web.host}/"):
        assert load(f"http://{web.host}/to?/picture", [allowed]) == HASH


@pytest.mark.e2e
@pytest.mark.linux
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_needs_a_trusted_certificate_for_the_host(web, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = "-keyout", key, "-out", certificate
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = web.get_request
    web.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
    hosts = ["127.0.0.1", "localhost"]
    try:
        _tls_context.cache_clear()
        assert "certificate is not trusted" in load(f"https://{web.host}/picture", hosts)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        _tls_context.cache_clear()
        assert load(f"https://{web.host}/to?/picture", hosts) == HASH
        assert "certificate is not trusted" in load(f"https://localhost:{web.server_port}/", hosts)
    finally:
        _tls_context.cache_clear()


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("192.0.2.*", "192.0.2.7", "192.0.2.other.test"),
        ("192.0.*:9000", "192.0.2.7:9000", "192.0.2.7.other.test:9000"),
        ("*.cdn.test", "a_1.b-2.cdn.test", "[2001:db8::1%25.cdn.test]"),
        ("*.cdn.test", "bücher.cdn.test", "other.test%00.cdn.test"),
        ("[2001:db8::1]", "[2001:db8::1]", "[2001:db8::2]"),
        ("*", "[2001:db8::1]", "[2001:db8::1%25zone]"),
    ],
)
def test_a_wildcard_covers_only_hosts_of_its_kind(entry, allowed, refused):
    """Only the check runs, so nothing is looked up or connected to."""
    url = httpx2.URL(f"http://{allowed}/")
    assert _checked(url, [entry]) == url
    with pytest.raises(BadImage, match=r"not in media\.allowed_hosts"):
        _checked(httpx2.URL(f"http://{refused}/"), [entry])


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ("missing", "answered 404"),
        ("loop", "redirects more than 3 times"),
        ("large", "its file is over 3"),
        ("slow", "took over 0.2 s"),
        ("to?file:///picture.png", "no http:// or https:// address"),
    ],
)
def test_a_download_has_limits(web, page, cause, monkeypatch):
    if page == "slow":
        monkeypatch.setattr("server.requests.image_loader.FETCH_SECONDS", 0.2)
    assert cause in load(f"http://{web.host}/{page}", [web.host])
